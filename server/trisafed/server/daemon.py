"""Running a server."""

import asyncio
import logging
import signal
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AsyncExitStack, ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

from trisafed.common.settings import Settings
from trisafed.server.heap import share_one_heap
from trisafed.server.host import Host
from trisafed.server.network.listener import Listener
from trisafed.server.observing.logs import log_as_json
from trisafed.server.observing.observers import Observers
from trisafed.server.origins.apart import BuiltApart, can_build_apart
from trisafed.server.origins.origin import Origin
from trisafed.server.storage.database import Database
from trisafed.server.storage.folder import Folder
from trisafed.server.worker import Worker

if TYPE_CHECKING:
    from torch import nn

    from trisafed.common.supervised import Evaluate

log = logging.getLogger("trisafed")


def serve(
    settings: Settings,
    model: "nn.Module | None" = None,
    evaluate: "Evaluate | None" = None,
    on_ready: Callable[[str], object] | None = None,
    on_dashboard: Callable[[str], object] | None = None,
) -> None:
    """Serve until the run is over, or until SIGINT or SIGTERM. It may be called in a notebook.

    `model` stands in for `server.model`, and `evaluate` for `evaluation.data`. `on_ready` gets the
    address once calls are being answered. Before that, `on_dashboard` gets the dashboard's URL,
    which otherwise goes to the log.
    """
    if settings.observe.log == "json":
        log_as_json()
    share_one_heap()
    folder = Folder(settings.server.state)
    with folder.claim(), closing(Database(folder.path, create=True, read_only=True)) as database:
        origin: Origin
        if evaluate is None and can_build_apart(settings):
            origin = BuiltApart(settings)
        else:
            from trisafed.server.origins.blueprint import Blueprint

            origin = Blueprint(settings, model, evaluate)
        del model  # the run has its own copy
        worker = Worker()
        with (
            Observers(folder.path, settings.observe) as observers,
            closing(Host(settings, folder, database, origin, worker.wake)) as host,
        ):

            def observe() -> None:
                if url := observers.start():
                    (on_dashboard or partial(log.info, "dashboard: %s"))(url)

            _run_apart(_serve(settings, host, worker, observe, on_ready), host.stop)


def _run_apart(serving: Coroutine[None, None, None], stop: Callable[[], None]) -> None:
    """On a thread of its own, since this one may be running an event loop, as in a notebook."""

    def interrupt(*_: object) -> None:
        log.info("stopping; start the server again with the same --state to resume")
        stop()

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, interrupt)
                stack.callback(signal.signal, number, before or signal.SIG_DFL)
        served = stack.enter_context(ThreadPoolExecutor(1, "serve")).submit(asyncio.run, serving)
        stack.callback(stop)  # whatever ends the wait
        # Python runs a signal's handler only between two waits on Windows, or if it hit a thread.
        while not served.done():
            wait([served], timeout=0.2)
        served.result()


async def _serve(
    settings: Settings,
    host: Host,
    worker: Worker,
    observe: Callable[[], None],
    on_ready: Callable[[str], object] | None,
) -> None:
    listener = Listener(settings)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(listener.stop)
        if listener.access:
            host.note_invites()
        observe()
        worker.start(host.tick)
        finished = asyncio.wrap_future(worker.finished)
        stack.push_async_callback(asyncio.wait, [finished])  # before the folder is released
        stack.callback(host.stop)
        await listener.start(host, worker)
        if settings.server.insecure:
            log.warning(
                "listening on %s without TLS: anyone who can reach it may join", listener.address
            )
        else:
            log.info("listening on %s", listener.address)
            log.info("let a device in with: trisafed invite NAME --state %s", settings.server.state)
        if on_ready:
            on_ready(listener.address)
        await finished
        # A slow device may still be fetching the final model.
        while listener.gate.is_downloading and not host.is_stopping:
            await asyncio.sleep(0.1)

"""Running a server."""

import asyncio
import logging
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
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
    """Serve until the run is over, or until SIGINT or SIGTERM.

    `model` stands in for `server.model`, and `evaluate` for `evaluation.data`. `on_ready` gets the
    address once calls are being answered. Before that, `on_dashboard` gets the dashboard's URL,
    which otherwise goes to the log.
    """
    if settings.observe.log == "json":
        log_as_json()
    share_one_heap()
    folder = Folder(settings.server.state)
    folder.claim()
    try:
        origin: Origin
        if evaluate is None and can_build_apart(settings):
            origin = BuiltApart(settings)
        else:
            from trisafed.server.origins.blueprint import Blueprint

            origin = Blueprint(settings, model, evaluate)
        del model  # the run has its own copy
        with Observers(folder.path, settings.observe) as observers:

            def observe() -> None:
                if url := observers.start():
                    (on_dashboard or partial(log.info, "dashboard: %s"))(url)

            asyncio.run(_serve(settings, folder, origin, observe, on_ready))
    finally:
        folder.release()


async def _serve(
    settings: Settings,
    folder: Folder,
    origin: Origin,
    observe: Callable[[], None],
    on_ready: Callable[[str], object] | None,
) -> None:
    worker = Worker()
    host = Host(settings, folder, origin, worker.wake)
    listener = Listener(settings)
    observe()
    interrupted = asyncio.Event()

    def interrupt() -> None:
        log.info("stopping; start the server again with the same --state to resume")
        interrupted.set()
        worker.post(host.stop)

    if threading.current_thread() is threading.main_thread():
        with suppress(NotImplementedError):  # Windows
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, interrupt)
    worker.start(host.tick)
    await listener.start(host, worker)
    if settings.server.insecure:
        log.warning(
            "listening on %s without TLS: anyone who can reach it may join", listener.address
        )
    else:
        log.info("listening on %s", listener.address)
        log.info("let a device in with: trisafed invite NAME --state %s", folder.path)
    sweeping = asyncio.create_task(listener.gate.sweep())
    try:
        if on_ready:
            on_ready(listener.address)
        await asyncio.wrap_future(worker.finished)
        # A slow device may still be fetching the final model.
        while listener.gate.is_downloading and not interrupted.is_set():
            await asyncio.sleep(0.1)
    finally:
        sweeping.cancel()
        await listener.stop()

"""The one thread that touches the run, so that events have an order and need no locks."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Worker:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self.finished: Future[None] = Future()

    def start(self, tick: Callable[[], float | None]) -> None:
        """`tick` runs after every job. It returns the longest wait for the next, or None to end."""
        threading.Thread(target=self._run, args=(tick,), name="run", daemon=True).start()

    def post(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # once posted, a job runs even if its caller is gone
        self._jobs.put((partial(job, *args, **kwargs), future))
        return future

    async def call(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.wrap_future(self.post(job, *args, **kwargs))

    def wake(self) -> None:
        self.post(lambda: None)

    def _run(self, tick: Callable[[], float | None]) -> None:
        try:
            while (seconds := tick()) is not None:
                with suppress(queue.Empty):
                    job, future = self._jobs.get(timeout=max(0, seconds))
                    try:
                        future.set_result(job())
                    except Exception as error:
                        future.set_exception(error)
        except Exception as error:
            self.finished.set_exception(error)
        else:
            self.finished.set_result(None)

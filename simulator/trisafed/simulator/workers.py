"""Where a simulation's jobs run: in this process, on this machine's cores, or on a Ray cluster."""

import logging
import multiprocessing
import os
import pickle
import queue
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, Protocol

import loky
import torch

from trisafed.common.errors import TrisaFedError
from trisafed.common.plugins import require_extra

_IDLE_SECONDS = 120  # so that the workers of a killed simulation do not stay for ever


@dataclass(frozen=True)
class Machines:
    workers: int | None = None  # unset: one for each core
    ray: str | None = None  # a cluster's address
    device: str = "cpu"


class Submit(Protocol):
    def __call__(self, method: str, *arguments: object) -> Future[Any]:
        """Start a method of some worker's object."""


class _Deferred(Future[Any]):
    """Runs in the thread that asks for its result, and never if none does."""

    def __init__(self, job: Callable[..., Any], *arguments: object) -> None:
        super().__init__()
        self._job = partial(job, *arguments)

    def result(self, timeout: float | None = None) -> Any:
        if not self.done():
            self.set_result(self._job())
        return super().result()


@contextmanager
def one_thread() -> Iterator[None]:
    """Sums depend on how many threads share them, and results must not."""
    threads, deterministic = torch.get_num_threads(), torch.backends.cudnn.deterministic
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = True
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.deterministic = deterministic


class _Worker:
    def __init__(self, make: Callable[[], object]) -> None:
        self._make, self._made = make, None

    def call(self, method: str, *arguments: object) -> Any:
        with one_thread():
            # Made here, so that its errors reach the caller like any other.
            self._made = self._made or self._make()  # type: ignore[assignment]
            return getattr(self._made, method)(*arguments)


_own: _Worker  # in a process of the local pool


def _start(make: Callable[[], object]) -> None:
    global _own
    _own = _Worker(make)
    sys.stdout = sys.stderr  # the user's code may print, and stdout is for the result
    multiprocessing.set_start_method(None, force=True)  # a DataLoader cannot start loky's processes


def _call(method: str, *arguments: object) -> Any:
    return _own.call(method, *arguments)


@contextmanager
def workers(make: Callable[[], object], machines: Machines, most: int) -> Iterator[Submit]:
    """Each worker has an object from `make`. More than `most` would have nothing to do."""
    if machines.ray:
        yield from _on_ray(make, machines, most)
    elif (count := min(machines.workers or loky.cpu_count(), most)) == 1:
        yield partial(_Deferred, _Worker(make).call)
    else:
        yield from _on_cores(make, count)


def _on_cores(make: Callable[[], object], count: int) -> Iterator[Submit]:
    pool = loky.ProcessPoolExecutor(
        count, timeout=_IDLE_SECONDS, initializer=_start, initargs=(make,)
    )
    try:
        # No signal interrupts a thread, so none leaves a worker half started.
        with ThreadPoolExecutor(1) as starter:
            starter.submit(_launch, pool).result()
        yield partial(pool.submit, _call)
    except pickle.PicklingError as error:
        raise TrisaFedError(
            f"the model, data or loop cannot be sent to other processes ({error}); use --workers 1"
        ) from error
    except BrokenExecutor as error:
        raise TrisaFedError(
            "a worker process died. If memory ran out, use fewer --workers"
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def _launch(pool: loky.ProcessPoolExecutor) -> None:
    if sys.platform != "win32":
        # Workers inherit this, and leave Ctrl-C to their parent. The tracker's start would undo it.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        pool.submit(int)  # the first job starts them all
    except (TypeError, RuntimeError) as error:  # what objects raise that will not be pickled
        raise pickle.PicklingError(error) from error


def _on_ray(make: Callable[[], object], machines: Machines, most: int) -> Iterator[Submit]:
    require_extra("ray", "ray", "running on a Ray cluster")
    import ray

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    _send_own_code_along()
    try:
        ray.init(machines.ray, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise TrisaFedError(f"cannot reach a Ray cluster at {machines.ray}: {error}") from error
    try:
        resource = "CPU" if machines.device == "cpu" else "GPU"
        if not (room := int(ray.cluster_resources().get(resource, 0))):
            raise TrisaFedError(f"the Ray cluster at {machines.ray} has no {resource}")
        kind: Any = ray.remote(_Worker)
        kind = kind.options(
            num_cpus=1, num_gpus=int(resource == "GPU"), scheduling_strategy="SPREAD"
        )
        shared = ray.put(make)
        idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(count := min(machines.workers or room, room, most)):
            idle.put(kind.remote(shared))

        def call(method: str, *arguments: object) -> Any:
            actor = idle.get()
            try:
                return ray.get(actor.call.remote(method, *arguments))
            except ray.exceptions.RayTaskError as error:
                raise error.cause from error
            finally:
                idle.put(actor)

        callers = ThreadPoolExecutor(count, "ray")
        try:
            yield lambda method, *arguments: callers.submit(call, method, *arguments)
        finally:
            callers.shutdown(wait=False, cancel_futures=True)
    finally:
        ray.shutdown()


def _send_own_code_along() -> None:
    """Other machines lack the modules of the current folder, and should not get its data."""
    from ray import cloudpickle

    for name, module in list(sys.modules.items()):
        folder = Path.cwd() / name
        if getattr(module, "__file__", None) in (f"{folder}.py", str(folder / "__init__.py")):
            cloudpickle.register_pickle_by_value(module)

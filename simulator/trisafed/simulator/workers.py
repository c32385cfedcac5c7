"""Where a simulation's jobs run: in this process, on this machine's cores, or on a Ray cluster."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import loky

from trisafed.common.plugins import require_extra
from trisafed.simulator.cores import on_cores
from trisafed.simulator.repeatable import one_thread

# Starts a method of some worker's object, given the method's name and its arguments.
Submit: TypeAlias = Callable[..., Future[Any]]


@dataclass(frozen=True)
class Machines:
    workers: int | None = None  # unset: one for each core
    ray: str | None = None  # a cluster's address
    device: str = "cpu"


class _Deferred(Future[Any]):
    """Runs in the thread that asks for its result, and never if none does."""

    def __init__(self, job: Callable[..., Any], *arguments: object) -> None:
        super().__init__()
        self._job = partial(job, *arguments)

    def result(self, timeout: float | None = None) -> Any:
        if not self.done():
            self.set_result(self._job())
        return super().result()


class _Worker:
    def __init__(self, make: Callable[[], object]) -> None:
        self._make = make
        self._made: object = None

    def __call__(self, method: str, *arguments: object) -> Any:
        with one_thread():
            # Made here, so that its errors reach the caller like any other.
            self._made = self._made or self._make()
            return getattr(self._made, method)(*arguments)


@contextmanager
def workers(make: Callable[[], object], machines: Machines, most: int) -> Iterator[Submit]:
    """Each worker has an object from `make`. More than `most` would have nothing to do."""
    worker, most = _Worker(make), min(machines.workers or most, most)
    if machines.ray:
        require_extra("ray", "ray", "running on a Ray cluster")
        from trisafed.simulator.cluster import on_ray

        yield from on_ray(worker, most, machines.ray, machines.device)
    elif (count := min(machines.workers or loky.cpu_count(), most)) > 1:
        yield from on_cores(worker, count)
    else:
        yield partial(_Deferred, worker)

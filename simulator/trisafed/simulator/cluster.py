"""Workers on a Ray cluster."""

import logging
import os
import queue
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError

from trisafed.common.errors import TrisaFedError


class _Actor:
    def __init__(self, worker: Callable[..., Any]) -> None:
        self._worker = worker

    def call(self, *arguments: object) -> Any:
        return self._worker(*arguments)


def on_ray(
    worker: Callable[..., Any], most: int, address: str, device: str
) -> Iterator[Callable[..., Future[Any]]]:
    """Yields a function that starts a call of `worker`, in one of up to `most` copies."""
    _send_own_code_along()
    with _connected(address):
        resource = "CPU" if device == "cpu" else "GPU"
        if resource not in ray.cluster_resources():
            raise TrisaFedError(f"the Ray cluster at {address} has no {resource}")
        # An actor for which there is no room waits, and so would the job that it was given.
        count = min(most, max(1, int(ray.available_resources().get(resource, 0))))
        kind: Any = ray.remote(_Actor)
        kind = kind.options(
            num_cpus=1, num_gpus=int(resource == "GPU"), scheduling_strategy="SPREAD"
        )
        with _failures_as_messages():
            shared = ray.put(worker)
        idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(count):
            idle.put(kind.remote(shared))
        callers = ThreadPoolExecutor(count, "ray")
        try:
            yield partial(callers.submit, _call_an_idle_actor, idle)
        finally:
            callers.shutdown(wait=False, cancel_futures=True)


@contextmanager
def _connected(address: str) -> Iterator[None]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RayError) as error:
        raise TrisaFedError(f"cannot reach a Ray cluster at {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _call_an_idle_actor(idle: queue.SimpleQueue[Any], *arguments: object) -> Any:
    actor = idle.get()
    try:
        with _failures_as_messages():
            return ray.get(actor.call.remote(*arguments))
    finally:
        idle.put(actor)


@contextmanager
def _failures_as_messages() -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        raise error.cause from error
    except RayError as error:
        raise TrisaFedError(f"a worker on the Ray cluster failed: {error}") from error
    except TypeError as error:  # Ray's word for what will not be pickled
        raise TrisaFedError(
            f"the model, data or loop cannot be sent to Ray ({error.__cause__ or error})"
        ) from error


def _send_own_code_along() -> None:
    """Other machines lack the modules of the current folder, and should not get its data."""
    for name, module in list(sys.modules.items()):
        folder = Path.cwd() / name
        if getattr(module, "__file__", None) in (f"{folder}.py", str(folder / "__init__.py")):
            cloudpickle.register_pickle_by_value(module)

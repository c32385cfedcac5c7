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
from pickle import PicklingError
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError

from trisafed.common.errors import TrisaFedError


class _Actor:
    """It is sent bytes, since arrays that Ray itself unpacks are read-only."""

    def __init__(self, worker: bytes) -> None:
        self._worker = cloudpickle.loads(worker)

    def call(self, arguments: bytes) -> Any:
        return self._worker(*cloudpickle.loads(arguments))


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
        shared = ray.put(_packed(worker))
        actors = [kind.remote(shared) for _ in range(count)]
        idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for actor in actors:
            idle.put(actor)
        callers = ThreadPoolExecutor(count, "ray")
        try:
            yield partial(callers.submit, _call_an_idle_actor, idle)
        finally:
            # Ray crashes the process if it is shut down while a thread is still in `ray.get`.
            callers.shutdown(wait=False, cancel_futures=True)
            for actor in actors:
                ray.kill(actor)
            callers.shutdown()


@contextmanager
def _connected(address: str) -> Iterator[None]:
    if ray.is_initialized():  # by the caller, whose connection is not ours to close
        yield
        return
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
        return ray.get(actor.call.remote(_packed(arguments)))
    except RayTaskError as error:
        raise error.cause from error
    except RayError as error:
        raise TrisaFedError(f"a worker on the Ray cluster failed: {error}") from error
    finally:
        idle.put(actor)


def _packed(value: object) -> Any:
    try:
        return cloudpickle.dumps(value)
    except (TypeError, RuntimeError, PicklingError) as error:
        raise TrisaFedError(f"the model, data or loop cannot be sent to Ray: {error}") from error


def _send_own_code_along() -> None:
    """Other machines lack the modules of the current folder, and should not get its data."""
    for name, module in list(sys.modules.items()):
        folder = Path.cwd() / name
        if getattr(module, "__file__", None) in (f"{folder}.py", str(folder / "__init__.py")):
            cloudpickle.register_pickle_by_value(module)

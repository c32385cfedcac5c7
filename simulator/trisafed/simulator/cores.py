"""Workers in processes of this machine."""

import multiprocessing
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from functools import partial
from multiprocessing import resource_tracker
from typing import Any

import loky

from trisafed.common.errors import TrisaFedError

_IDLE_SECONDS = 120  # so that the workers of a killed simulation do not stay for ever

_own: Callable[..., Any]  # in a process of the pool


def on_cores(worker: Callable[..., Any], count: int) -> Iterator[Callable[..., Future[Any]]]:
    """Yields a function that starts a call of `worker`, in one of `count` copies."""
    # loky starts the next process only when this one has read its data. Wrapped, the data is one
    # block of bytes, which is read before the seconds that it takes to import torch.
    start = loky.wrap_non_picklable_objects(partial(_start, worker), keep_wrapper=False)
    pool = loky.ProcessPoolExecutor(count, timeout=_IDLE_SECONDS, initializer=start)
    try:
        # A job starts the missing processes. No signal interrupts a thread half way through that.
        with ThreadPoolExecutor(1, initializer=_leave_ctrl_c_to_the_main_thread) as starter:
            yield lambda *arguments: starter.submit(_submit, pool, *arguments).result()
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


def _leave_ctrl_c_to_the_main_thread() -> None:
    """The processes that this thread starts inherit the mask."""
    if sys.platform != "win32":
        resource_tracker.ensure_running()  # its start would undo the mask
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})


def _submit(pool: Any, *arguments: object) -> Any:
    try:
        return pool.submit(_call, *arguments)
    except BrokenExecutor:
        raise
    except (TypeError, RuntimeError) as error:  # what objects raise that will not be pickled
        raise pickle.PicklingError(error) from error


def _start(worker: Callable[..., Any]) -> None:
    global _own
    _own = worker
    sys.stdout = sys.stderr  # the user's code may print, and stdout is for the result
    multiprocessing.set_start_method(None, force=True)  # a DataLoader cannot start loky's processes


def _call(*arguments: object) -> Any:
    return _own(*arguments)

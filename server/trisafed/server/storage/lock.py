"""One server to a state folder."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from trisafed.common.errors import TrisaFedError

_PATIENCE = 0.5  # `is_locked` holds the lock for an instant


@contextmanager
def _holding(folder: Path, seconds: float) -> Iterator[None]:
    """Locks the folder itself, since a lock on a file is lost when someone deletes the file."""
    if sys.platform == "win32":  # which cannot lock a folder, or delete an open file
        yield
        return
    import fcntl

    descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + seconds
    try:
        while True:
            try:  # those who only look do not hinder each other
                fcntl.flock(
                    descriptor, (fcntl.LOCK_EX if seconds else fcntl.LOCK_SH) | fcntl.LOCK_NB
                )
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise Timeout(str(folder)) from None
                time.sleep(0.02)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child would keep it
        os.close(descriptor)


def _file_lock(folder: Path, seconds: float) -> FileLock:
    """The lock of Windows, and the one that servers of earlier releases hold and heed."""
    return FileLock(folder / "server.lock", timeout=seconds, thread_local=False)


def lock(folder: Path) -> ExitStack:
    """It lasts until the result is closed, or the process ends."""
    with ExitStack() as held:
        try:
            held.enter_context(_holding(folder, _PATIENCE))
            held.enter_context(_file_lock(folder, _PATIENCE))
        except Timeout:
            raise TrisaFedError(f"another server is using the state folder {folder}") from None
        return held.pop_all()


def is_locked(folder: Path) -> bool:
    try:
        with _holding(folder, 0):
            # Trying that lock writes to its file, and a server always has these two.
            if all((folder / name).exists() for name in ("server.lock", "run.db-wal")):
                with _file_lock(folder, 0):
                    pass
    except Timeout:
        return True
    except OSError:  # a read-only copy
        pass
    return False

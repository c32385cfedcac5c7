"""The files of a state folder."""

import os
import secrets
import threading
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from trisafed.common.errors import TrisaFedError
from trisafed.common.files import sync


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.uploads = path / "uploads"
        self.models = path / "models"
        self._lock = FileLock(path / "server.lock", thread_local=False)
        self.orders = path / "orders"
        self._spares = path / "spares"
        self._spare_files: list[Path] = []

    def claim(self) -> None:
        """Become its one server, until `release` or the end of the process."""
        # Starting afresh beside stray files would delete them, or a run that has lost its index.
        if not (self.path / "run.db").exists():
            for stray in (*self.models.glob("*"), *self.uploads.glob("*")):
                raise TrisaFedError(f"{self.path} holds {stray} but no run.db; use another --state")
        is_new = not self.path.exists()  # the parent of one that was made for us may be unreadable
        for folder in (self.path, self.uploads, self.models, self.orders, self._spares):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (self.path, self.path.absolute().parent) if is_new else (self.path,):
            sync(folder)
        try:
            self._lock.acquire(timeout=0.5)  # `is_served` may hold it for an instant
        except Timeout:
            raise TrisaFedError(f"another server is using the state folder {self.path}") from None
        remove_others(self.orders, "*", ())  # meant for a server that has gone

    def release(self) -> None:
        self._lock.release()

    def is_served(self) -> bool:
        try:
            with self._lock.acquire(timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # a read-only copy
            return False

    def open_upload(self, name: str) -> BinaryIO:
        return (self.uploads / name).open("rb", buffering=0)

    def create_upload(self, path: Path) -> None:
        try:
            self._spare_files.pop().replace(path)
        except (IndexError, FileNotFoundError):
            path.touch()

    def remove_upload(self, name: str) -> None:
        (self.uploads / name).unlink(missing_ok=True)

    def retire_upload(self, name: str) -> None:
        """The file is kept as a spare: overwriting takes half as long as writing afresh."""
        self._spare_files.append((self.uploads / name).replace(self._spares / name))

    def remove_spares(self) -> None:
        self._spare_files = []
        remove_others(self._spares, "*", ())


def remove_others(folder: Path, pattern: str, keep: Collection[str]) -> None:
    for path in folder.glob(pattern):
        if path.name not in keep:
            path.unlink(missing_ok=True)


class Spool:
    """One upload on its way to the disk. Any thread may call it."""

    def __init__(self, folder: Folder, task: int) -> None:
        self.name = f"{task}-{secrets.token_hex(4)}"
        self.size = 0
        self._folder, self._path = folder, folder.uploads / f"{self.name}.part"
        self._lock = threading.Lock()
        self._discarded = False

    def write(self, pieces: Iterable[bytes | memoryview]) -> None:
        with self._lock:
            if self._discarded:
                return
            if not self.size:
                self._folder.create_upload(self._path)
            with self._path.open("r+b") as file:
                file.seek(self.size)
                self.size += sum(map(file.write, pieces))

    def seal(self) -> None:
        """After this, the file survives a power cut."""
        with self._lock:
            os.truncate(self._path, self.size)  # a spare may have been longer
            self._path = self._path.replace(self._path.with_name(self.name))
            sync(self._path)
        sync(self._path.parent)

    def discard(self) -> None:
        with self._lock:
            self._discarded = True
            self._path.unlink(missing_ok=True)

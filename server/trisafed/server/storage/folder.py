"""The files of a state folder."""

import os
import secrets
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from trisafed.common.files import sync
from trisafed.server.integrity import Damaged, checksum
from trisafed.server.storage.lock import is_locked, lock


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.uploads = path / "uploads"
        self.models = path / "models"
        self.orders = path / "orders"
        self.backup_sign = path / "private-backup"  # in a private run's, which may not be served
        self._spares = path / "spares"
        self._spare_files: list[Path] = []

    def make(self) -> None:
        is_new = not self.path.exists()  # the parent of one that was made for us may be unreadable
        for folder in (self.path, self.uploads, self.models, self.orders, self._spares):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (self.path, self.path.absolute().parent) if is_new else (self.path,):
            sync(folder)

    def claim(self) -> ExitStack:
        """Become its one server, until the result is closed or the process ends."""
        self.make()
        held = lock(self.path)
        remove_others(self.orders, ())  # meant for a server that has gone
        return held

    def is_served(self) -> bool:
        return is_locked(self.path)

    def new_place_aside(self) -> Path:
        """A folder for files that the run has no more use for, and may not delete."""
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        for folder in (self.path / "set-aside", self.path / "set-aside" / name):
            folder.mkdir(mode=0o700, exist_ok=True)
            sync(folder.parent)
        return folder

    def open_upload(self, name: str) -> BinaryIO:
        try:
            return (self.uploads / name).open("rb", buffering=0)
        except FileNotFoundError:
            raise Damaged(self.uploads / name, "is missing") from None

    def create_upload(self, path: Path) -> None:
        try:
            self._spare_files.pop().replace(path)
        except (IndexError, FileNotFoundError, PermissionError):
            path.touch()

    def remove_upload(self, name: str) -> None:
        (self.uploads / name).unlink(missing_ok=True)

    def retire_upload(self, name: str) -> None:
        """The file is kept as a spare: overwriting takes half as long as writing afresh."""
        # Windows refuses while someone reads the file. The next start deletes it.
        with suppress(FileNotFoundError, PermissionError):
            self._spare_files.append((self.uploads / name).replace(self._spares / name))

    def remove_spares(self) -> None:
        self._spare_files = []
        remove_others(self._spares, ())


def remove_others(folder: Path, keep: Collection[str]) -> None:
    for path in folder.glob("*"):
        if path.name not in keep and not path.is_dir():  # a NAS or a desktop may add folders
            path.unlink(missing_ok=True)


class Spool:
    """One upload on its way to the disk. Any thread may call it."""

    def __init__(self, folder: Folder, task: int) -> None:
        self.name = f"{task}-{secrets.token_hex(4)}"
        self.size = 0
        self.checksums: list[int] = []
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
                for piece in pieces:
                    self.checksums.append(checksum(piece))
                    self.size += file.write(piece)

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

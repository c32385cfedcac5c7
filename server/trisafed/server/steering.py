"""Orders to a live server, passed through a folder that only the state folder's owner can enter."""

import json
import os
import re
import time
import uuid
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Literal, TypeAlias, cast

from trisafed.common.errors import TrisaFedError
from trisafed.common.files import write_private
from trisafed.server.storage.database import Database
from trisafed.server.storage.folder import Folder

Verb: TypeAlias = Literal["pause", "resume", "stop", "rollback"]

# An order is an empty file, so the server can take one from root, and on a full disk.
_ORDER = re.compile(r"(pause|resume|stop|rollback)-(\d*)-\w+\.order")
_LOOK_SECONDS = 0.25


def give_order(state: Path | str, verb: Verb, round_number: int | None = None) -> str:
    """Returns the server's answer, once the order is carried out and stored."""
    folder = Folder(Path(state))
    if not all(_may_write(path) for path in (folder.path, folder.orders)):
        raise TrisaFedError(f"only the owner of {state} can steer its run")
    with closing(Database(folder.path, read_only=True)):
        if not folder.is_served():
            raise TrisaFedError(f"no server is running on {state}; start it first")
    number = "" if round_number is None else round_number
    order = folder.orders / f"{verb}-{number}-{uuid.uuid4().hex}.order"
    answer = order.with_suffix(".answer")
    order.touch()
    try:
        while order.exists() and folder.is_served():
            time.sleep(0.05)
        if not answer.exists():
            raise TrisaFedError("the server ended before it answered; see `trisafed status`")
        done, words = json.loads(answer.read_bytes())
    finally:
        order.unlink(missing_ok=True)
        answer.unlink(missing_ok=True)
    if not done:
        raise TrisaFedError(words)
    return str(words)


def _may_write(folder: Path) -> bool:
    try:
        return not folder.exists() or os.access(folder, os.W_OK | os.X_OK)
    except PermissionError:
        return False


class Orders:
    """The server's end. An order stays until its answer is written, and is carried out once."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._looked = folder.orders, 0.0
        self._answers: dict[Path, tuple[bool, str]] = {}  # those that are still to be written

    def obey(self, carry_out: Callable[[Verb, int | None], str]) -> None:
        if (now := time.monotonic()) < self._looked + _LOOK_SECONDS:
            return
        self._looked = now
        for order in self._folder.glob("*.order"):
            if not (words := _ORDER.fullmatch(order.name)):
                continue
            if order not in self._answers:
                number = int(words[2]) if words[2] else None
                try:
                    self._answers[order] = True, carry_out(cast(Verb, words[1]), number)
                except TrisaFedError as error:
                    self._answers[order] = False, str(error)
            write_private(order.with_suffix(".answer"), json.dumps(self._answers[order]))
            order.unlink(missing_ok=True)
            del self._answers[order]

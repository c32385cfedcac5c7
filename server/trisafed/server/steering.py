"""Orders to a live server, passed through a folder that only the state folder's owner can enter."""

import json
import time
import uuid
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Literal, TypeAlias

from trisafed.common.errors import TrisaFedError
from trisafed.common.files import write_private
from trisafed.server.storage.database import Database
from trisafed.server.storage.folder import Folder

Verb: TypeAlias = Literal["pause", "resume", "stop", "rollback"]

_LOOK_SECONDS = 0.25


def give_order(state: Path | str, verb: Verb, round_number: int | None = None) -> str:
    """Returns the server's answer, once the order is carried out and stored."""
    folder = Folder(Path(state))
    with closing(Database(folder.path)):
        if not folder.is_served():
            raise TrisaFedError(f"no server is running on {state}; start it first")
    order = folder.orders / f"{uuid.uuid4().hex}.order"
    answer = order.with_suffix(".answer")
    write_private(order, json.dumps([verb, round_number]))
    try:
        while not answer.exists():
            time.sleep(0.05)
            if not folder.is_served() and not answer.exists():
                raise TrisaFedError("the server ended before it answered")
        done, words = json.loads(answer.read_text())
    finally:
        order.unlink(missing_ok=True)
        answer.unlink(missing_ok=True)
    if not done:
        raise TrisaFedError(words)
    return str(words)


class Orders:
    """The server's end."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._looked = folder.orders, 0.0
        for stale in self._folder.iterdir():  # meant for a server that has gone
            stale.unlink()

    def obey(self, carry_out: Callable[[Verb, int | None], str]) -> None:
        if (now := time.monotonic()) < self._looked + _LOOK_SECONDS:
            return
        self._looked = now
        for order in self._folder.glob("*.order"):
            try:
                text = order.read_text()
            except FileNotFoundError:  # withdrawn
                continue
            try:
                answer = True, carry_out(*json.loads(text))
            except TrisaFedError as error:
                answer = False, str(error)
            order.unlink(missing_ok=True)
            write_private(order.with_suffix(".answer"), json.dumps(answer))

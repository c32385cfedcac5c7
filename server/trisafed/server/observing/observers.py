"""The watchers that `observe.*` asks for, on threads beside a server."""

import logging
import sqlite3
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from trisafed.common.errors import TrisaFedError
from trisafed.common.settings import Observe
from trisafed.server.observing.web import Web, token_of

log = logging.getLogger("trisafed")

_WEB_SHARE = 0.05  # of one core, however many ask
_BOARD_SECONDS = 2


class Observers(ExitStack):
    """Making it finds mistakes in the settings. `start` it once the folder holds a run."""

    def __init__(self, state: Path, settings: Observe) -> None:
        super().__init__()
        self._state, self._logs = state, settings.tensorboard
        if self._logs:
            from trisafed.server.observing.boards import Board

            self._board = Board
        token, address = token_of(state, keep=True), settings.dashboard
        self._web = None
        try:
            if address:
                self._web = self.enter_context(Web(state, address, token, _WEB_SHARE))
        except TrisaFedError as error:
            if "dashboard" in settings.model_fields_set:
                raise
            log.warning("%s", error)  # nobody asked for it, so training goes on without

    def start(self) -> str | None:
        """Returns the dashboard's URL."""
        if self._logs:
            board = self.enter_context(closing(self._board(self._state, self._logs)))
            stop = threading.Event()
            self._run("tensorboard", lambda: _repeat(board.catch_up, stop), stop.set)
        if web := self._web:
            self._run("dashboard", lambda: web.serve_forever(0.1), web.shutdown)
            self.callback(web.viewers.see_off)
        return web.url if web else None

    def _run(self, name: str, job: Callable[[], None], stop: Callable[[], None]) -> None:
        thread = threading.Thread(target=job, name=name, daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(stop)


def _repeat(write: Callable[[], None], stop: threading.Event) -> None:
    trouble, is_last = "", False
    while not is_last:
        is_last = stop.wait(_BOARD_SECONDS)
        try:
            write()
            trouble = ""
        except (TrisaFedError, OSError, sqlite3.DatabaseError) as error:  # training can go on
            if trouble != str(error):
                log.warning("cannot write the TensorBoard curves: %s", error)
            trouble = str(error)

"""Says what the server is doing now: in the log, and in the record that `status` reads."""

import logging
import time
from collections.abc import Callable
from typing import Any

from trisafed.server.coordinator import Coordinator
from trisafed.server.rules.state import Member
from trisafed.server.storage.database import Database

log = logging.getLogger("trisafed")

_REFRESH_SECONDS = 0.5
_WORTH_SAYING_SECONDS = 3


class Bulletin:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._refreshed = 0.0
        self._published: object = None
        self._wait: tuple[int, str] | None = None
        self._say_at: float | None = None

    def update(self, coordinator: Coordinator | None, awaiting: Callable[[], str]) -> None:
        now = time.monotonic()
        if now < self._refreshed + _REFRESH_SECONDS:
            return
        self._refreshed = now
        wait = (coordinator.run.state.version if coordinator else 0, awaiting())
        if wait != self._wait:
            self._wait, self._say_at = wait, now + _WORTH_SAYING_SECONDS
        elif self._say_at and now >= self._say_at:
            self._say_at = None
            log.info("waiting for %s", wait[1])
        self.publish(coordinator, wait[1])

    def publish(self, coordinator: Coordinator | None, awaiting: str) -> None:
        record = {"awaiting": awaiting, "clients": _clients(coordinator) if coordinator else []}
        if record != self._published:
            with self._database.transaction(durable=False):
                self._database.set("live", record)
            self._published = record


def _clients(coordinator: Coordinator) -> list[dict[str, Any]]:
    state, present = coordinator.run.state, coordinator.rules.present
    clients = []
    for name in sorted({*state.members, *present}):
        member, presence = state.members.get(name) or Member(), present.get(name)
        report = presence.report if presence else None
        clients.append(
            {
                "name": name,
                "state": "away" if not report else "training" if name in state.tasks else "idle",
                "examples": report.examples
                if report and report.examples is not None
                else member.examples,
                "sre": report.sre if report else None,
                "updates": member.updates,
                "discarded": member.discarded,
                "last_round": member.last_round or None,
                "error": coordinator.errors.get(name),
            }
        )
    return clients

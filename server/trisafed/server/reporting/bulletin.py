"""Says what the server is doing now: in the log, and in the run's record."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trisafed.server.coordinator import Coordinator
from trisafed.server.reporting.activity import Doing
from trisafed.server.rules.state import Member, State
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
        self._has_taken_over = False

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
        if coordinator:
            coordinator.activity.sweep()
            with suppress(OSError):
                os.utime(coordinator.run.folder.path)  # a pulse that takes no room on the disk
        self.publish(coordinator, wait[1])

    def publish(self, coordinator: Coordinator | None, awaiting: str) -> None:
        """Writes only what has changed, so a large or idle fleet costs little."""
        live: dict[str, Any] = {"awaiting": awaiting}
        if coordinator:
            self._take_over(coordinator)
            state, rules = coordinator.run.state, coordinator.rules
            live |= {"began": state.began, "paused_at": state.paused_at, "has_pulse": True}
            live["expecting"] = rules.is_expecting(coordinator.now())
            live["declined"] = rules.has_declined
            has_scorers = coordinator.activity.has_scorers and not _is_private(state)
            live["scored"] = has_scorers or coordinator.scoring.board.source == "server"
        if live == self._published and not (coordinator and coordinator.activity.changed):
            return
        with self._database.transaction(durable=False):
            # Readers tell the run's time from these two, so that a wait needs no further writes.
            clocks = {"clock": coordinator.now() if coordinator else 0, "time": time.time()}
            self._database.set("live", live | clocks)
            if coordinator:
                activity = coordinator.activity
                self._database.set_clients(_client(coordinator, name) for name in activity.changed)
                self._database.add_activity(activity.changes)
        self._published = live
        if coordinator:
            activity.changed.clear()
            activity.changes.clear()

    def _take_over(self, coordinator: Coordinator) -> None:
        """After a restart everyone is gone, and the run's clock has gone back to its last fact."""
        if self._has_taken_over:
            return
        activity = coordinator.activity
        rows = {client["name"]: client for client in self._database.clients()}
        names = {*rows, *coordinator.run.state.members}
        with self._database.transaction(durable=False):
            self._database.forget_activity(after=activity.started)
            self._database.add_activity((name, activity.started, "gone") for name in rows)
        for name in names:
            doing = activity.clients.setdefault(name, Doing(since=activity.started))
            if not doing.error and (row := rows.get(name)):
                doing.error, doing.error_time = row["error"], row.get("error_time")
                doing.recovered |= row.get("recovered", False)
        activity.changed |= names
        self._has_taken_over = True


def _is_private(state: State) -> bool:
    return bool(state.private_rounds or state.private_round_is_open)


def _client(coordinator: Coordinator, name: str) -> dict[str, Any]:
    state, doing = coordinator.run.state, coordinator.activity.clients[name]
    member, task = state.members.get(name) or Member(), state.tasks.get(name)
    presence = coordinator.rules.present.get(name)
    report = presence.report if presence else None
    work, failures = member.work, presence.failures if presence else 0
    trained = 0 if _is_private(state) else work.seconds or member.took  # it keeps no true counts
    return {
        "name": name,
        "state": doing.state,
        "since": doing.since,
        "task_since": task.at if task else None,
        "examples": report.examples
        if report and report.examples is not None
        else member.examples or None,
        "sre": report.sre if report else None,
        "updates": member.updates,
        "discarded": member.discarded,
        "last_round": member.last_round or None,
        "task_seconds": member.took or None,
        "speed": member.examples * work.passes / trained if trained else None,
        "refused": member.refused and failures > 0,  # one that joins again may have been mended
        "failures": failures,
        "limited": member.limited,
        "stood_still": member.stood_still,
        "error": doing.error,
        "error_time": doing.error_time,
        "recovered": doing.recovered,
    }

"""What each client is doing, and since when. No decision of the run depends on it."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from heapq import nsmallest
from statistics import median

from trisafed.common.proto import federation_pb2 as pb
from trisafed.server.network.peer import Peer
from trisafed.server.rules.facts import Ended, Fact, RoundClosed, Task, TaskDropped, Update
from trisafed.server.rules.federation import Federation

_LATE = 3  # times as long as the fleet's recent tasks took
_QUIET_SECONDS = 2  # before a client is probed, and again before it counts as silent
_PROBES_A_SWEEP = 16
_UNWRITTEN_CHANGES = 100_000  # a full disk must not fill the memory too


@dataclass
class Doing:
    state: str = "gone"  # or idle, training, uploading, late, silent
    since: float = 0
    error: str | None = None
    error_time: float | None = None  # by the wall clock, which is the one that people go by
    recovered: bool = False  # whether an update of it has been accepted since
    probed: float | None = None  # when it was sent a probe that it has yet to answer


class Activity:
    """Any thread may call `hear`, `begin_upload` and `end_upload`."""

    def __init__(self, rules: Federation, peers: Mapping[str, Peer], now: Callable[[], float]):
        self._rules, self._peers, self._now = rules, peers, now
        self.started = now()
        self.clients: dict[str, Doing] = {}
        # The bulletin empties these two.
        self.changed: set[str] = set()
        self.changes: deque[tuple[str, float, str]] = deque(maxlen=_UNWRITTEN_CHANGES)
        self._heard: dict[str, float] = {}
        self._uploads: dict[str, float] = {}
        self._durations: deque[float] = deque(maxlen=64)
        self._late_after = math.inf

    @property
    def has_scorers(self) -> bool:
        return any(peer.evaluates for peer in self._peers.values())

    def hear(self, name: str) -> None:
        if name in self._peers:
            self._heard[name] = self._now()

    def begin_upload(self, name: str) -> float:
        began = self._uploads[name] = self._now()
        return began

    def end_upload(self, name: str, began: float) -> None:
        if self._uploads.get(name) == began:  # or a retry has taken its place
            self._uploads.pop(name, None)

    def arrive(self, name: str) -> None:
        self.hear(name)
        self.clients.setdefault(name, Doing())
        self.refresh(name)

    def leave(self, name: str) -> bool:
        """Returns whether it had stopped answering."""
        if was_silent := self.clients[name].state == "silent":
            self.note_error(name, "stopped answering, and lost its connection")
        self.clients[name].probed = None
        self.refresh(name)
        return was_silent

    def note_error(self, name: str, error: str) -> None:
        if doing := self.clients.get(name):
            doing.error, doing.error_time, doing.recovered = error, time.time(), False
            self.changed.add(name)

    def follow(self, fact: Fact) -> None:
        """Catch up with a fact that the rules have taken in."""
        if isinstance(fact, Update):
            task, _ = self._rules.state.buffer[-1]
            self._durations.append(fact.at - task.at)
            if began := self._uploads.pop(fact.client, None):
                self._enter(fact.client, "uploading", began)
            self.clients.setdefault(fact.client, Doing()).recovered = True
        if isinstance(fact, Task | TaskDropped | Update):
            self.refresh(fact.client)
        elif isinstance(fact, RoundClosed):  # with which the guard has spoken
            self.changed.update(s.client for s in fact.shares if s.client in self.clients)
            if fact.restores is not None:  # which discards updates
                self.changed.update(self.clients)
        elif isinstance(fact, Ended):
            for name in self._peers:
                self.refresh(name)

    def refresh(self, name: str) -> None:
        now = self._now()
        self.changed.add(name)
        self._enter(name, self._state(name, now), now)

    def sweep(self) -> None:
        """Notice what only time brings about, and probe the clients that keep a round waiting."""
        now, run = self._now(), self._rules.state
        if self._durations:
            self._late_after = max(_QUIET_SECONDS, _LATE * median(self._durations))
        suspects = []
        for name in self._peers:
            doing, heard = self.clients[name], self._heard[name]
            if doing.probed is not None and heard > doing.probed:
                doing.probed = None
            if doing.state == "idle" and name not in run.tasks:
                continue
            self._enter(name, self._state(name, now), now)
            is_missed = doing.state == "late" or now > run.opened + _QUIET_SECONDS
            if is_missed and doing.probed is None and now > heard + _QUIET_SECONDS:
                suspects.append((heard, name))
        for _, name in nsmallest(_PROBES_A_SWEEP, suspects):
            self.clients[name].probed = now
            self._peers[name].send(pb.ServerMessage(probe=pb.Probe()))

    def _state(self, name: str, now: float) -> str:
        if name not in self._peers:
            return "gone"
        if not (task := self._rules.state.tasks.get(name)):
            return "idle"
        probed = self.clients[name].probed
        if probed is not None and self._heard[name] <= probed < now - _QUIET_SECONDS:
            return "silent"
        if name in self._uploads:
            return "uploading"
        return "late" if now > task.at + self._late_after else "training"

    def _enter(self, name: str, state: str, at: float) -> None:
        doing = self.clients.setdefault(name, Doing())
        if state != doing.state:
            doing.state, doing.since = state, max(at, doing.since)
            self.changed.add(name)
            self.changes.append((name, doing.since, state))

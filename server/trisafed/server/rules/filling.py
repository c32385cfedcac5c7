"""How full a round has to be, and how long it waits to get there."""

import math
from collections.abc import Iterator
from itertools import islice

from trisafed.common.settings import Settings
from trisafed.server.rules.guard import is_suspect
from trisafed.server.rules.roster import Roster
from trisafed.server.rules.state import Member, State

_SUSPECT_SECONDS = 10
_SMALLEST_BUFFER = 4
_ROBUST_BUFFER = 10  # in a smaller round, chance often puts the hostile in the majority
_RECENT_ROUNDS = 10
_SLOW = 4  # times as long as another client's task
_GUARDED_FLEET = 3  # of two clients that disagree, either may be the faulty one


class Filling:
    def __init__(self, settings: Settings, state: State, roster: Roster) -> None:
        self._state, self._roster = state, roster
        self._schedule, self._weighting = settings.schedule, settings.weighting
        self._buffer = settings.schedule.buffer
        if settings.aggregation.name != "mean" and not settings.schedule.synchronous:
            self._buffer = self._buffer or _ROBUST_BUFFER
        self._buffer_follows_fleet = not (settings.schedule.synchronous or self._buffer)

    def buffer_size(self) -> float:
        if not self._buffer_follows_fleet:
            return self._buffer or math.inf
        slots = min(self._schedule.concurrency or math.inf, len(self._roster.present))
        return max(_SMALLEST_BUFFER, math.ceil(math.sqrt(slots)))

    def timer(self) -> float:
        """When the open round closes with what it has."""
        if not self._state.buffer:
            return math.inf
        schedule = self._schedule
        deadline = self._state.opened + (schedule.round_seconds or math.inf)
        if not self._buffer_follows_fleet:
            return deadline
        patience = min(self._patience(), default=math.inf)
        if self._is_guarded() and self._state.updates < 2:
            # The guard would like a second update to judge the first by.
            patience = max(patience, self._state.buffer[0][1].at + _SUSPECT_SECONDS)
        return min(deadline, patience)

    def held_until(self) -> float:
        """A faulty client is often the first to answer, before there is anyone to compare with."""
        state = self._state
        if state.version or state.updates >= _GUARDED_FLEET or not self._weighting.guard:
            return 0
        suspects = (update.at for _, update in state.buffer if is_suspect(update))
        return min(suspects, default=-math.inf) + _SUSPECT_SECONDS

    def peers(self) -> dict[str, Member]:
        """Those whom the guard compares an update with."""
        return self._state.members if self._is_guarded() else {}

    def coverage(self) -> float:
        """A short round takes a short step, or the one site in it would pull the model its way."""
        if not self._buffer_follows_fleet or self._weighting.damping == "none":
            return 1
        since = max(1, self._state.version + 1 - _RECENT_ROUNDS)
        recent = (name for name, m in self._state.members.items() if m.last_round >= since)
        fleet = {*islice(self._roster.able, _SMALLEST_BUFFER), *islice(recent, _SMALLEST_BUFFER)}
        wanted = min(_SMALLEST_BUFFER, self._schedule.concurrency or math.inf, len(fleet))
        return min(1, len(self._state.buffer) / wanted)

    def _is_guarded(self) -> bool:
        fleet = max(len(self._roster.present), len(self._state.members))
        return self._weighting.guard and fleet >= _GUARDED_FLEET

    def _patience(self) -> Iterator[float]:
        """How long clients that only the open round keeps from a free slot will wait.

        A round of one site pulls the model towards that site's data, so a peer that is merely a
        little slower is worth waiting for. A slow device is not.
        """
        training = self._roster.training.values()
        if len(training) < (self._schedule.concurrency or math.inf):
            newest = max((task.at for task in training), default=0)
            for task, update in self._state.buffer:
                if update.version == self._state.version:
                    took = update.at - task.at
                    yield max(update.at + took, newest + _SLOW * took)

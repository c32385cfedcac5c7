"""How many more clients may train now, and which."""

import heapq
import math
import random
from collections.abc import Iterator

from trisafed.common.errors import TrisaFedError
from trisafed.common.plugins import choose
from trisafed.common.settings import Settings
from trisafed.server.parts import SELECTORS
from trisafed.server.rules.roster import Roster
from trisafed.server.rules.round_policy import RoundPolicy
from trisafed.server.rules.selectors import Candidate, Pool
from trisafed.server.rules.state import State

_RANKED_PER_SPARE = 50  # a ranking of 500 clients serves for 10 more grants
_RANKING_SECONDS = 1


class Slots:
    def __init__(
        self, settings: Settings, state: State, roster: Roster, policy: RoundPolicy
    ) -> None:
        self._state, self._roster, self._policy = state, roster, policy
        self._schedule, self._selection = settings.schedule, settings.selection
        self._select = choose("selection.name", settings.selection.name, SELECTORS)
        self._shortlist: list[str] = []
        self._ranked_at = 0.0

    def fill(self, now: float) -> list[str]:
        """The clients that get a task now."""
        if not (self._roster.free and self._policy.may_start_tasks()):
            return []
        if (slots := self._free_slots(now)) <= 0:
            return []
        if unheard := self._policy.unheard() & self._roster.free:
            return heapq.nsmallest(slots, unheard)
        return self._choose(slots, now)

    def expiries(self) -> Iterator[float]:
        if self._slots_expire():
            for task in self._roster.training.values():
                yield task.at + self._schedule.slot_seconds

    def _slots_expire(self) -> bool:
        """A hung loop cannot be told from a slow one, so neither keeps its slot for ever."""
        return self._schedule.concurrency is not None and not self._schedule.synchronous

    def _free_slots(self, now: float) -> int:
        schedule, roster = self._schedule, self._roster
        if schedule.concurrency is None:
            return len(self._roster.present)
        free = schedule.concurrency - self._policy.slots_taken(len(roster.contributors))
        if self._slots_expire():
            return free - sum(now < expiry for expiry in self.expiries())
        return free - len(roster.training)

    def _is_idle(self, name: str, now: float) -> bool:
        return name in self._roster.free and now >= self._roster.resting.get(name, 0)

    def _choose(self, slots: int, now: float) -> list[str]:
        """A large fleet's ranking serves for several grants, since making one looks at everyone."""
        self._shortlist = [name for name in self._shortlist if self._is_idle(name, now)]
        if len(self._shortlist) < slots or now > self._ranked_at + _RANKING_SECONDS:
            ranking = self._rank(slots, now)
            self._shortlist = ranking[: slots + len(ranking) // _RANKED_PER_SPARE]
            self._ranked_at = now
        chosen, self._shortlist = self._shortlist[:slots], self._shortlist[slots:]
        return chosen

    def _rank(self, slots: int, now: float) -> list[str]:
        roster, selection = self._roster, self._selection
        if not (idle := sorted(name for name in roster.free if self._is_idle(name, now))):
            return []
        busy = sorted(roster.able - roster.free)
        if not roster.training and len(roster.contributors) < self._schedule.quorum:
            busy = []  # a selector that keeps preferring them would leave the quorum out of reach
        pool = Pool(
            [self._candidate(name, now) for name in idle],
            [self._candidate(name, now) for name in busy],
            slots,
            random.Random(f"{selection.seed} {self._state.next_task}"),
            selection,
        )
        ranking = list(dict.fromkeys(getattr(client, "name", "") for client in self._select(pool)))
        if not set(ranking) <= set(idle):
            raise TrisaFedError(f"selector '{selection.name}' must return members of pool.idle")
        return ranking

    def _candidate(self, name: str, now: float) -> Candidate:
        client = self._roster.present[name]
        # One that keeps failing never gets to have trained, and would rank first for ever.
        sre, member = 0 if client.failures else client.report.sre, self._state.members.get(name)
        return Candidate(
            name,
            math.inf if sre is None else sre,
            client.report.examples or (member and member.examples) or None,
            now - client.idle_since,
            member.novelty if member else 0,
        )

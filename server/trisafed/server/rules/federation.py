"""Who trains, which updates count, and when a round closes.

Methods that return facts change nothing durable. A driver stores each fact and then calls `apply`,
so a failed write or a refusal leaves the run as it was.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from trisafed.common.errors import Refused, TrisaFedError
from trisafed.common.layout import Layout
from trisafed.common.plugins import choose
from trisafed.common.settings import Settings
from trisafed.server.rules.claims import Report, check_update
from trisafed.server.rules.closing import close_round
from trisafed.server.rules.facts import (
    PAUSED,
    Ended,
    Fact,
    Restarted,
    RoundClosed,
    Task,
    TaskDropped,
    Update,
)
from trisafed.server.rules.guard import Guard, is_suspect
from trisafed.server.rules.layers import carried
from trisafed.server.rules.roster import Roster
from trisafed.server.rules.selectors import SELECTORS, Candidate, Pool
from trisafed.server.rules.state import Member, State
from trisafed.server.rules.weighting import WEIGHERS

_REJOIN_SECONDS = 10  # how long a restarted server expects its clients back
_RANKED_PER_SPARE = 50  # a ranking of 500 clients serves for 10 more grants
_RANKING_SECONDS = 1
_SUSPECT_SECONDS = 10
_SMALLEST_BUFFER = 4
_ROBUST_BUFFER = 10  # in a smaller round, chance often puts the hostile in the majority
_RECENT_ROUNDS = 10
_SLOW = 4  # times as long as another client's task
_GUARDED_FLEET = 3  # of two clients that disagree, either may be the faulty one


class Federation:
    def __init__(self, settings: Settings, state: State, layout: Layout) -> None:
        self.state, self._layout = state, layout
        self._roster = Roster(state)
        self.present = self._roster.present
        self._shortlist: list[str] = []
        self._ranked_at = 0.0
        self._settings = settings
        self._schedule = settings.schedule
        self._buffer = settings.schedule.buffer
        if settings.aggregation.name != "mean" and not settings.schedule.synchronous:
            self._buffer = self._buffer or _ROBUST_BUFFER
        self._buffer_follows_fleet = not (settings.schedule.synchronous or self._buffer)
        self._select = choose("selection.name", settings.selection.name, SELECTORS)
        self._weigh = choose("weighting.name", settings.weighting.name, WEIGHERS)
        self._expected: set[str] = set()
        self._expected_until = 0.0
        self._halt: tuple[str, bool] | None = None

    # What clients do

    def arrive(self, name: str, session: str, report: Report, now: float) -> None:
        self._roster.arrive(name, session, report, now)
        self._expected.discard(name)

    def leave(self, name: str) -> None:
        """Its task stays valid in case it comes back, but holds no slot."""
        self._roster.leave(name)

    def report(self, name: str, report: Report) -> None:
        self._roster.report(name, report)

    def receipt(self, name: str, task: int) -> int | None:
        """The round that this task's update counts in, if it was accepted already."""
        member = self.state.members.get(name)
        return member.last_round if member and member.last_task == task else None

    def check(self, update: Update) -> Task:
        """The task that the update answers, unless it has to be refused."""
        if self.state.ended:
            raise Refused("the run is over")
        task = self.state.tasks.get(update.client)
        if task is None or task.id != update.task:
            if self.state.members.get(update.client, Member()).rolled_back == update.task:
                raise Refused(f"task {update.task} was dropped when the run was rolled back")
            raise Refused(f"task {update.task} is not an open task of '{update.client}'")
        if not task.version <= update.version <= self.state.version:
            raise Refused(f"task {task.id} cannot have started from version {update.version}")
        check_update(update)
        if self._settings.weighting.guard:
            Guard(update, self._peers()).refuse_if_absurd()
        return task

    def holds(self, name: str, task: int) -> bool:
        return name in self.state.tasks and self.state.tasks[name].id == task

    # What the server does

    def halt(self, reason: str, deliver_best: bool) -> None:
        """End the run, once the updates that have receipts are in the model."""
        self._halt = reason, deliver_best

    def decide(self, now: float) -> Sequence[Fact]:
        """What should happen next. Apply it and ask again, until the answer is empty."""
        if self.state.ended:
            return []
        is_paused = self.state.paused_at is not None
        if halt := self._halt or (None if is_paused else self._limit_reached(now)):
            return [self._close("end", now) if self._has_open_work() else Ended(*halt, now)]
        if self._roster.orphans:
            return [TaskDropped(name, "restarted", now) for name in self._roster.orphans]
        if is_paused:
            return []
        if self.state.began is None and len(self._roster.able) < self._schedule.min_clients:
            return []
        return self._advance(now)

    def roll_back(self, round_number: int, now: float) -> list[Fact]:
        """An old model becomes the next version. What was trained on the others is dropped."""
        state = self.state
        restored = RoundClosed(
            round=state.version + 1,
            at=now,
            seconds=(state.paused_at or now) - (state.began or 0),
            cause=f"rollback to round {round_number}",
            shares=(),
            freshness=state.usual_freshness,
            damping=1,
            metrics={},
            activated=tuple(state.activated.values()),
            epsilon=self.epsilon(),
            restores=round_number,
        )
        return [*(TaskDropped(name, "rolled back", now) for name in state.tasks), restored]

    def epsilon(self) -> float | None:
        """The privacy spent so far, if the run is private."""
        return None

    def as_stored(self, update: Update) -> Update:
        return update

    def _has_open_work(self) -> bool:
        return bool(self.state.buffer)

    def _advance(self, now: float) -> Sequence[Fact]:
        has_quorum = len(self._roster.contributors) >= self._schedule.quorum
        may_close = has_quorum and now >= self._held_until()
        if may_close and len(self.state.buffer) >= self._buffer_size():
            return [self._close("count", now)]
        if may_close and now >= self._timer():
            return [self._close("timer", now)]
        if grants := self._grants(now):
            return grants
        if may_close and not self._roster.training and not self.is_expecting(now):
            return [self._close("nobody left", now)]
        return []

    def apply(self, fact: Fact) -> None:
        if isinstance(fact, Restarted):
            recent = max(1, self.state.version)
            members = self.state.members.items()
            self._expected = {*self.state.tasks, *(n for n, m in members if m.last_round >= recent)}
            self._expected_until = fact.at + _REJOIN_SECONDS
        self.state.apply(fact)
        self._roster.follow(fact)

    def next_deadline(self, now: float) -> float:
        """When `decide` may have a new answer although nothing has happened."""
        times = [self._timer(), self._time_limit(), self._expected_until, self._held_until()]
        if self._slots_expire():
            seconds = self._schedule.slot_seconds
            times += [task.at + seconds for task in self._roster.training.values()]
        times += self._roster.resting.values()
        return min((time for time in times if time > now), default=math.inf)

    def is_expecting(self, now: float) -> bool:
        """Whether clients that were here before a restart may still be on their way back."""
        return bool(self._expected) and now < self._expected_until

    def awaiting(self) -> str:
        """What the run is waiting for, in words."""
        able, schedule = self._roster.able, self._schedule
        if self.state.paused_at is not None:
            return PAUSED
        if self.state.began is None and schedule.min_clients > max(1, len(able)):
            return f"clients with data: {len(able)} of the {schedule.min_clients} needed to start"
        if training := sorted(self._roster.training):
            more = f" and {len(training) - 5} more" if len(training) > 5 else ""
            return f"updates from {', '.join(training[:5])}{more}"
        if self._held_until() > 0 and len(self._roster.contributors) >= schedule.quorum:
            return "more clients, for a few seconds, to compare a very large first update with"
        if self.state.buffer:
            count = len(self._roster.contributors)
            return f"a quorum: {count} of {schedule.quorum} clients have sent an update"
        if able:
            return "a client that completes a task: all have skipped, or were refused or not chosen"
        return "a client with data"

    # The reasoning behind decisions

    def _is_guarded(self) -> bool:
        fleet = max(len(self.present), len(self.state.members))
        return self._settings.weighting.guard and fleet >= _GUARDED_FLEET

    def _peers(self) -> dict[str, Member]:
        return self.state.members if self._is_guarded() else {}

    def _held_until(self) -> float:
        """A faulty client is often the first to answer, before there is anyone to compare with."""
        state = self.state
        if state.version or state.updates >= _GUARDED_FLEET or not self._settings.weighting.guard:
            return 0
        suspects = (update.at for _, update in state.buffer if is_suspect(update))
        return min(suspects, default=-math.inf) + _SUSPECT_SECONDS

    def _time_limit(self) -> float:
        began, seconds = self.state.began, self._settings.stop.seconds
        return math.inf if began is None or seconds is None else began + seconds

    def _limit_reached(self, now: float) -> tuple[str, bool] | None:
        stop = self._settings.stop
        if self.state.version >= (stop.rounds or math.inf):
            return f"round {stop.rounds} was the last", False
        if now >= self._time_limit():
            return f"{stop.seconds:g} seconds have passed", False
        return None

    def _buffer_size(self) -> float:
        if not self._buffer_follows_fleet:
            return self._buffer or math.inf
        slots = min(self._schedule.concurrency or math.inf, len(self.present))
        return max(_SMALLEST_BUFFER, math.ceil(math.sqrt(slots)))

    def _timer(self) -> float:
        """When the open round closes with what it has."""
        if not self.state.buffer:
            return math.inf
        schedule = self._schedule
        deadline = self.state.opened + (schedule.round_seconds or math.inf)
        if not self._buffer_follows_fleet:
            return deadline
        patience = min(self._patience(), default=math.inf)
        if self._is_guarded() and self.state.updates < 2:
            # The guard would like a second update to judge the first by.
            patience = max(patience, self.state.buffer[0][1].at + _SUSPECT_SECONDS)
        return min(deadline, patience)

    def _patience(self) -> Iterator[float]:
        """How long clients that only the open round keeps from a free slot will wait.

        A round of one site pulls the model towards that site's data, so a peer that is merely a
        little slower is worth waiting for. A slow device is not.
        """
        training = self._roster.training.values()
        if len(training) < (self._schedule.concurrency or math.inf):
            newest = max((task.at for task in training), default=0)
            for task, update in self.state.buffer:
                if update.version == self.state.version:
                    took = update.at - task.at
                    yield max(update.at + took, newest + _SLOW * took)

    def _slots_expire(self) -> bool:
        """A hung loop cannot be told from a slow one, so neither keeps its slot for ever."""
        return self._schedule.concurrency is not None and not self._schedule.synchronous

    def _free_slots(self, now: float) -> int:
        schedule, roster = self._schedule, self._roster
        if schedule.concurrency is None:
            return len(self.present)
        if self._slots_expire():
            expiries = (task.at + schedule.slot_seconds for task in roster.training.values())
            return schedule.concurrency - sum(now < expiry for expiry in expiries)
        return schedule.concurrency - len(roster.training) - len(roster.contributors)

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
        roster, selection = self._roster, self._settings.selection
        if not (idle := sorted(name for name in roster.free if self._is_idle(name, now))):
            return []
        busy = sorted(roster.able - roster.free)
        if not roster.training and len(roster.contributors) < self._schedule.quorum:
            busy = []  # a selector that keeps preferring them would leave the quorum out of reach
        pool = Pool(
            [self._candidate(name, now) for name in idle],
            [self._candidate(name, now) for name in busy],
            slots,
            random.Random(f"{selection.seed} {self.state.next_task}"),
            selection,
        )
        ranking = list(dict.fromkeys(getattr(client, "name", "") for client in self._select(pool)))
        if not set(ranking) <= set(idle):
            raise TrisaFedError(f"selector '{selection.name}' must return members of pool.idle")
        return ranking

    def _grants(self, now: float) -> list[Task]:
        if not self._roster.free or (slots := self._free_slots(now)) <= 0:
            return []
        return self._tasks_for(self._choose(slots, now), now)

    def _tasks_for(self, names: Sequence[str], now: float) -> list[Task]:
        return [self._task(self.state.next_task + n, name, now) for n, name in enumerate(names)]

    def _task(self, task_id: int, name: str, now: float) -> Task:
        client = self.present[name]
        deep, groups = carried(self._layout, self.state, name, self._settings.layers)
        return Task(
            id=task_id,
            client=name,
            session=client.session,
            version=self.state.version,
            deep=deep,
            groups=groups,
            at=now,
            sre=client.report.sre,
            waited=now - client.idle_since,
        )

    def _candidate(self, name: str, now: float) -> Candidate:
        client = self.present[name]
        # One that keeps failing never gets to have trained, and would rank first for ever.
        sre, member = 0 if client.failures else client.report.sre, self.state.members.get(name)
        return Candidate(
            name,
            math.inf if sre is None else sre,
            client.report.examples,
            now - client.idle_since,
            member.novelty if member else 0,
        )

    def _close(self, cause: str, now: float) -> Fact:
        weighting = self._settings.weighting
        closed = close_round(self.state, self._weigh, weighting, self._peers(), cause, now)
        if not self._buffer_follows_fleet or weighting.damping == "none":
            return closed
        # A short round takes a short step, or the one site in it would pull the model its own way.
        since = max(1, closed.round - _RECENT_ROUNDS)
        recent = (name for name, member in self.state.members.items() if member.last_round >= since)
        fleet = {*islice(self._roster.able, _SMALLEST_BUFFER), *islice(recent, _SMALLEST_BUFFER)}
        wanted = min(_SMALLEST_BUFFER, self._schedule.concurrency or math.inf, len(fleet))
        return replace(closed, coverage=min(1, len(self.state.buffer) / wanted))

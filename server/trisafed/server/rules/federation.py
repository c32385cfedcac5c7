"""Who trains, which updates count, and when a round closes.

Methods that return facts change nothing durable. A driver stores each fact and then calls `apply`,
so a failed write or a refusal leaves the run as it was.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from trisafed.common.errors import Refused
from trisafed.common.layout import Layout
from trisafed.common.plugins import choose
from trisafed.common.settings import Settings
from trisafed.common.text import listed
from trisafed.server.parts import WEIGHERS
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
from trisafed.server.rules.guard import ADVICE, GUARDED_FLEET, Guard, Verdict, is_suspect
from trisafed.server.rules.layers import carried
from trisafed.server.rules.limits import Limits
from trisafed.server.rules.roster import Roster
from trisafed.server.rules.round_policy import round_policy
from trisafed.server.rules.slots import Slots
from trisafed.server.rules.state import Member, State
from trisafed.server.rules.task_length import task_length, training_seconds

_REJOIN_SECONDS = 10  # how long a restarted server expects its clients back
_SUSPECT_SECONDS = 10
_MISSED_ROUNDS = 5  # at the end, from which a client is named
_TIMED_CLIENTS = 100  # enough for a median


class Federation:
    def __init__(
        self, settings: Settings, state: State, layout: Layout, model_norm: float = 0
    ) -> None:
        self.state, self._layout, self._model_norm = state, layout, model_norm
        self._roster = Roster(state, settings.rounds_have_deadlines)
        self.present = self._roster.present
        self._settings = settings
        self._schedule = settings.schedule
        self._limits = Limits(settings.stop, state)
        self._policy = round_policy(settings, state, self._roster, self._limits)
        self._slots = Slots(settings, state, self._roster, self._policy)
        self._weigh = choose("weighting.name", settings.weighting.name, WEIGHERS)
        self._expected: set[str] = set()
        self._expected_until = 0.0
        self._halt: tuple[str, bool] | None = None
        self.has_declined = False  # by its scores. The run then ends with its best model.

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
            self._guard(update).refuse_if_absurd()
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
            if self._has_open_work():
                return [self._close("end", now)]
            reason, deliver_best = halt
            if self.has_declined and not deliver_best:
                reason += "; the best-scored model is delivered, since later ones are clearly worse"
            return [Ended(reason, deliver_best or self.has_declined, now, self._caveats())]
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
            damping=1,
            metrics={},
            activated=tuple(state.activated.values()),
            epsilon=self.epsilon(),
            restores=round_number,
        )
        return [*(TaskDropped(name, "rolled back", now) for name in state.tasks), restored]

    def notice(self, name: str) -> str:
        """What a client is told of its last update."""
        member = self.state.members.get(name)
        return (
            f"the last update was {member.limited}; {ADVICE}" if member and member.limited else ""
        )

    def epsilon(self) -> float | None:
        """The privacy spent so far, if the run is private."""
        return None

    def as_stored(self, update: Update) -> Update:
        return update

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
        times = [
            self._timer(),
            self._limits.time(),
            self._expected_until,
            self._held_until(),
        ]
        times += (*self._slots.expiries(), *self._roster.resting.values())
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
        if self.state.buffer and (unheard := self._policy.unheard()):
            return f"a first update from {listed(sorted(unheard))} (stop a client that has hung)"
        if self._roster.training:
            return f"updates from {listed(sorted(self._roster.training))}"
        if self._held_until() > 0 and len(self._roster.contributors) >= schedule.quorum:
            return "more clients, for a few seconds, to compare a very large first update with"
        if self.state.buffer:
            count = len(self._roster.contributors)
            return f"a quorum: {count} of {schedule.quorum} clients have sent an update"
        if not self._policy.may_start_tasks():
            return "the time limit, before which no further round fits"
        if able:
            return "a client that completes a task: all have skipped, or were refused or not chosen"
        return "a client with data"

    # The reasoning behind decisions

    def _has_open_work(self) -> bool:
        return bool(self.state.buffer)

    def _advance(self, now: float) -> Sequence[Fact]:
        has_quorum = len(self._roster.contributors) >= self._schedule.quorum
        may_close = has_quorum and now >= self._held_until()
        if may_close and len(self.state.buffer) >= self._policy.size:
            return [self._close("count", now)]
        if may_close and now >= self._timer():
            return [self._close("timer", now)]
        if grants := self._tasks_for(self._slots.fill(now), now):
            return grants
        if may_close and not self._roster.training and not self.is_expecting(now):
            return [self._close("nobody left", now)]
        return []

    def _timer(self) -> float:
        return self._policy.deadline()

    def _held_until(self) -> float:
        """A huge first update waits for others to be compared with."""
        state = self.state
        if state.version or state.updates >= GUARDED_FLEET or not self._settings.weighting.guard:
            return 0
        suspects = (update.at for _, update in state.buffer if is_suspect(update))
        return min(suspects, default=-math.inf) + _SUSPECT_SECONDS

    def _limit_reached(self, now: float) -> tuple[str, bool] | None:
        reason = self._limits.reached(now)
        return (reason, False) if reason else None

    def _tasks_for(self, names: Sequence[str], now: float) -> list[Task]:
        tasks = [self._task(self.state.next_task + n, name, now) for n, name in enumerate(names)]
        # Counted in rounds, short tasks would make for a less trained model.
        if not tasks or not self._schedule.equal_time or self._settings.stop.rounds:
            return tasks
        members = self.state.members
        present = (member for name, member in members.items() if name in self._roster.able)
        timed = list(islice(present, _TIMED_CLIENTS))
        length = task_length(timed, self.state)
        seconds = (training_seconds(length, members.get(name), timed) for name in names)
        return [replace(task, length=length, seconds=next(seconds)) for task in tasks]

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
            notice=self.notice(name),
        )

    def _caveats(self) -> tuple[str, ...]:
        members = self.state.members
        uncounted = {n for n in self._roster.able if n not in members or not members[n].updates}
        refused = {name for name, member in members.items() if member.refused}
        since = self.state.version - _MISSED_ROUNDS
        overdue = {name for name, task in self._roster.training.items() if task.version < since}
        limited = {name for name, member in members.items() if member.limited}
        idle = {name for name, m in members.items() if m.stood_still}
        names = {
            "The last update of {} changed no weight.": idle,
            "The guard was limiting the updates of {}. See weighting.guard.": limited,
            "The last update of {} was refused.": refused,
            "The last rounds went without {}, whose task was overdue.": overdue - uncounted,
            "The model holds nothing from {}, from whom no update came.": uncounted - refused,
        }
        return tuple(words.format(listed(sorted(some))) for words, some in names.items() if some)

    def _guard(self, update: Update) -> Guard:
        members = self.state.members
        is_guarded = max(len(self.present), len(members)) >= GUARDED_FLEET
        return Guard(update, members if is_guarded else {}, self._model_norm)

    def _judge(self, update: Update) -> Verdict:
        guarded = self._settings.weighting.guard
        return self._guard(update).verdict() if guarded else Verdict(update.examples)

    def _weighed(self, cause: str, now: float) -> RoundClosed:
        weighting, is_settling = self._settings.weighting, self._limits.is_settling()
        return close_round(self.state, self._weigh, weighting, cause, now, self._judge, is_settling)

    def _close(self, cause: str, now: float) -> RoundClosed:
        closed = self._weighed(cause, now)
        if cause != "end":
            return closed
        return replace(closed, damping=closed.damping * self._policy.coverage())

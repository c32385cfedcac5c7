"""Who trains, which updates count, and when a round closes.

Methods that return facts change nothing durable. A driver stores each fact and then calls `apply`,
so a failed write or a refusal leaves the run as it was.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trisafed.common.errors import Refused, TrisaFedError
from trisafed.common.plugins import choose
from trisafed.common.settings import Settings
from trisafed.server.rules.claims import Report, check_update
from trisafed.server.rules.closing import close_round
from trisafed.server.rules.facts import Ended, Fact, Restarted, Task, TaskDropped, Update
from trisafed.server.rules.guard import Guard
from trisafed.server.rules.layers import is_full_round
from trisafed.server.rules.selectors import SELECTORS, Candidate, Pool
from trisafed.server.rules.state import State
from trisafed.server.rules.weighting import WEIGHERS

_REJOIN_SECONDS = 10  # how long a restarted server expects its clients back
_LONGEST_REST = 60
_GUARDED_FLEET = 3  # of two clients that disagree, either may be the faulty one


@dataclass
class Presence:
    """What holds of a client only while it is connected."""

    session: str
    report: Report
    idle_since: float
    failures: int = 0  # tasks skipped or refused in a row
    rests_until: float = 0


class Federation:
    def __init__(self, settings: Settings, state: State) -> None:
        self.state = state
        self.present: dict[str, Presence] = {}
        self._settings = settings
        self._schedule = settings.schedule
        self._select = choose("selection.name", settings.selection.name, SELECTORS)
        self._weigh = choose("weighting.name", settings.weighting.name, WEIGHERS)
        self._expected: set[str] = set()
        self._expected_until = 0.0
        self._halt: tuple[str, bool] | None = None

    # What clients do

    def arrive(self, name: str, session: str, report: Report, now: float) -> None:
        self.present[name] = Presence(session, report, now)
        self._expected.discard(name)

    def leave(self, name: str) -> None:
        """Its task stays valid in case it comes back, but holds no slot."""
        self.present.pop(name, None)

    def report(self, name: str, report: Report) -> None:
        if name in self.present:
            self.present[name].report = report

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
            raise Refused(f"task {update.task} is not an open task of '{update.client}'")
        if not task.version <= update.version <= self.state.version:
            raise Refused(f"task {task.id} cannot have started from version {update.version}")
        check_update(update)
        if self._is_guarded():
            Guard(update, self.state.members).refuse_if_absurd()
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
        if halt := self._halt or self._limit_reached(now):
            return [self._close("end", now) if self.state.buffer else Ended(*halt, now)]
        if orphans := self._orphaned_tasks(now):
            return orphans
        if self.state.began is None and len(self._able()) < self._schedule.min_clients:
            return []
        has_quorum = len(self._contributors()) >= self._schedule.quorum
        if has_quorum and len(self.state.buffer) >= self._buffer_size():
            return [self._close("count", now)]
        if has_quorum and now >= self._timer():
            return [self._close("timer", now)]
        if grants := self._grants(now):
            return grants
        if has_quorum and not self._training() and not self.is_expecting(now):
            return [self._close("nobody left", now)]
        return []

    def apply(self, fact: Fact) -> None:
        if isinstance(fact, Restarted):
            recent = max(1, self.state.version)
            members = self.state.members.items()
            self._expected = {*self.state.tasks, *(n for n, m in members if m.last_round >= recent)}
            self._expected_until = fact.at + _REJOIN_SECONDS
        version = self.state.version
        self.state.apply(fact)
        if self.state.version != version:
            for presence in self.present.values():
                presence.rests_until = 0
        if isinstance(fact, Update | TaskDropped) and (client := self.present.get(fact.client)):
            client.idle_since = fact.at
            if isinstance(fact, Update):
                client.failures = 0
            elif fact.cause != "restarted":
                client.rests_until = fact.at + min(2**client.failures / 4, _LONGEST_REST)
                client.failures = min(client.failures + 1, 10)

    def next_deadline(self, now: float) -> float:
        """When `decide` may have a new answer although nothing has happened."""
        times = [self._timer(), self._time_limit(), self._expected_until]
        times += [task.at + self._schedule.slot_seconds for task in self._training()]
        times += [client.rests_until for client in self.present.values()]
        return min((time for time in times if time > now), default=math.inf)

    def is_expecting(self, now: float) -> bool:
        """Whether clients that were here before a restart may still be on their way back."""
        return bool(self._expected) and now < self._expected_until

    def awaiting(self) -> str:
        """What the run is waiting for, in words."""
        able, schedule = self._able(), self._schedule
        if self.state.began is None and schedule.min_clients > max(1, len(able)):
            return f"clients with data: {len(able)} of the {schedule.min_clients} needed to start"
        if training := sorted(task.client for task in self._training()):
            more = f" and {len(training) - 5} more" if len(training) > 5 else ""
            return f"updates from {', '.join(training[:5])}{more}"
        if self.state.buffer:
            count = len(self._contributors())
            return f"a quorum: {count} of {schedule.quorum} clients have sent an update"
        if able:
            return "a client that completes a task: all have skipped, or were refused or not chosen"
        return "a client with data"

    # The reasoning behind decisions

    def _able(self) -> list[str]:
        return [name for name, client in self.present.items() if client.report.examples != 0]

    def _training(self) -> list[Task]:
        return [task for task in self.state.tasks.values() if task.client in self.present]

    def _contributors(self) -> set[str]:
        return {task.client for task, _ in self.state.buffer}

    def _is_guarded(self) -> bool:
        fleet = max(len(self.present), len(self.state.members))
        return self._settings.weighting.guard and fleet >= _GUARDED_FLEET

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

    def _orphaned_tasks(self, now: float) -> list[TaskDropped]:
        return [
            TaskDropped(task.client, "restarted", now)
            for task in self._training()
            if task.session != self.present[task.client].session
        ]

    def _buffer_size(self) -> float:
        if self._schedule.buffer or self._schedule.synchronous:
            return self._schedule.buffer or math.inf
        return max(4, min(self._schedule.concurrency or math.inf, len(self.present)) // 3)

    def _timer(self) -> float:
        """When the open round closes with what it has."""
        if not self.state.buffer:
            return math.inf
        schedule = self._schedule
        deadline = self.state.opened + (schedule.round_seconds or math.inf)
        if schedule.synchronous or schedule.buffer:
            return deadline
        if self._is_guarded() and self.state.updates < 2:
            return deadline  # the guard needs a second update to judge the first by
        return min([deadline, *self._patience()])

    def _patience(self) -> Iterator[float]:
        """A client that only the open round keeps from a free slot waits as long as it trained."""
        if len(self._training()) < (self._schedule.concurrency or math.inf):
            for task, update in self.state.buffer:
                if update.version == self.state.version:
                    yield update.at + (update.at - task.at)

    def _free_slots(self, now: float) -> int:
        schedule = self._schedule
        if schedule.concurrency is None:
            return len(self.present)
        if schedule.synchronous:
            return schedule.concurrency - len(self._training()) - len(self._contributors())
        # A hung loop cannot be told from a slow one, so neither keeps its slot for ever.
        recent = [task for task in self._training() if now < task.at + schedule.slot_seconds]
        return schedule.concurrency - len(recent)

    def _grants(self, now: float) -> list[Task]:
        if (slots := self._free_slots(now)) <= 0:
            return []
        idle, busy = [], []
        for name in self._able():
            member = self.state.members.get(name)
            if name in self.state.tasks or (member and member.last_version == self.state.version):
                busy.append(name)
            elif now >= self.present[name].rests_until:
                idle.append(name)
        if not idle:
            return []
        if not self._training() and len(self._contributors()) < self._schedule.quorum:
            busy = []  # a selector that keeps preferring them would leave the quorum out of reach
        selection = self._settings.selection
        pool = Pool(
            [self._candidate(name, now) for name in sorted(idle)],
            [self._candidate(name, now) for name in sorted(busy)],
            slots,
            random.Random(f"{selection.seed} {self.state.next_task}"),
            selection,
        )
        chosen = list(dict.fromkeys(self._select(pool)))[:slots]
        if not set(chosen) <= set(pool.idle):
            raise TrisaFedError(f"selector '{selection.name}' must return members of pool.idle")
        deep = is_full_round(self.state.version, self._settings.layers)
        return [
            Task(
                id=self.state.next_task + number,
                client=client.name,
                session=self.present[client.name].session,
                version=self.state.version,
                deep=deep,
                at=now,
                sre=self.present[client.name].report.sre,
                waited=client.waited,
            )
            for number, client in enumerate(chosen)
        ]

    def _candidate(self, name: str, now: float) -> Candidate:
        client = self.present[name]
        # One that keeps failing never gets to have trained, and would rank first for ever.
        sre = 0 if client.failures else client.report.sre
        waited = now - client.idle_since
        return Candidate(name, math.inf if sre is None else sre, client.report.examples, waited)

    def _close(self, cause: str, now: float) -> Fact:
        weighting = self._settings.weighting
        return close_round(self.state, self._weigh, weighting, self._is_guarded(), cause, now)

"""Who is connected, and what each is doing. None of it is durable."""

from collections.abc import Iterable
from dataclasses import dataclass

from trisafed.server.rules.claims import Report
from trisafed.server.rules.facts import Ended, Fact, RoundClosed, Task, TaskDropped, Update
from trisafed.server.rules.state import Member, State

_LONGEST_REST = 60


@dataclass
class Presence:
    session: str
    report: Report
    idle_since: float
    failures: int = 0  # tasks skipped or refused in a row


class Roster:
    """Sorts clients as events come, so that no decision has to look through the whole fleet."""

    def __init__(self, state: State, once_a_round: bool) -> None:
        self._state, self._once_a_round = state, once_a_round
        self.present: dict[str, Presence] = {}
        self.able: set[str] = set()  # present, and not known to be without data
        self.unheard: set[str] = set()  # able, and yet to answer a task
        self.free: set[str] = set()  # able, with no task, and not done with this version
        self.training: dict[str, Task] = {}  # the tasks of those present
        self.orphans: dict[str, Task] = {}  # of those, the ones granted before a restart
        self.resting: dict[str, float] = {}  # until when, after a skip or a refusal
        self.contributors = {task.client for task, _ in state.buffer}

    def arrive(self, name: str, session: str, report: Report, now: float) -> None:
        self.present[name] = Presence(session, report, now)
        self.resting.pop(name, None)
        self._sort([name])

    def leave(self, name: str) -> None:
        self.present.pop(name, None)
        self.resting.pop(name, None)
        self._sort([name])

    def report(self, name: str, report: Report) -> None:
        if name in self.present:
            self.present[name].report = report
            self._sort([name])

    def follow(self, fact: Fact) -> None:
        """Catch up with a fact that the state has taken in."""
        match fact:
            case Task():
                self._sort([fact.client])
            case Update() | TaskDropped():
                self._end_task(fact)
            case RoundClosed():
                self._sort(self.contributors)
                self.contributors, self.resting = set(), {}
            case Ended():
                self._sort(list(self.training))

    def _end_task(self, fact: Update | TaskDropped) -> None:
        name = fact.client
        self._sort([name])
        if isinstance(fact, Update):
            self.contributors.add(name)
        if not (client := self.present.get(name)):
            return
        client.idle_since = fact.at
        if isinstance(fact, Update):
            client.failures = 0
        elif fact.cause in ("skipped", "refused"):
            self.resting[name] = fact.at + min(2**client.failures / 4, _LONGEST_REST)
            client.failures = min(client.failures + 1, 10)

    def _is_done(self, member: Member) -> bool:
        version = self._state.version
        return member.last_round > version if self._once_a_round else member.last_version == version

    def _sort(self, names: Iterable[str]) -> None:
        state = self._state
        for name in names:
            self.able.discard(name)
            self.unheard.discard(name)
            self.free.discard(name)
            self.training.pop(name, None)
            self.orphans.pop(name, None)
            if not (client := self.present.get(name)):
                continue
            if task := state.tasks.get(name):
                self.training[name] = task
                if task.session != client.session:
                    self.orphans[name] = task
            if client.report.examples != 0:
                self.able.add(name)
                member = state.members.get(name)
                if not (member and member.is_heard):
                    self.unheard.add(name)
                if not task and not (member and self._is_done(member)):
                    self.free.add(name)

"""What a run remembers across restarts, and how each fact changes it."""

from dataclasses import dataclass, field

from trisafed.server.rules.facts import (
    Ended,
    Fact,
    Restarted,
    RoundClosed,
    Section,
    Task,
    TaskDropped,
    Update,
)

# Grants are not synced to disk, so a power cut can forget a few. Their ids must not come back.
_TASK_IDS_SKIPPED = 1_000_000
_FRESHNESS_MEMORY = 0.9


@dataclass
class Member:
    """A client that has had a task."""

    updates: int = 0
    discarded: int = 0
    last_task: int | None = None  # this and what follows describe its last accepted update
    last_round: int = 0
    last_version: int = -1
    examples: int = 0
    norms: dict[Section, float] = field(default_factory=dict)
    peaks: dict[Section, float] = field(default_factory=dict)  # the largest norms that counted


@dataclass
class State:
    version: int = 0  # the number of closed rounds
    next_task: int = 1
    clock: float = 0
    began: float | None = None
    opened: float = 0  # when the open round began
    ended: Ended | None = None
    tasks: dict[str, Task] = field(default_factory=dict)  # open ones, by client
    activated: dict[str, Task] = field(default_factory=dict)  # granted in the open round
    buffer: list[tuple[Task, Update]] = field(default_factory=list)
    members: dict[str, Member] = field(default_factory=dict)
    updates: int = 0
    usual_freshness: float = 1
    bytes_up: int = 0
    bytes_down: int = 0

    def apply(self, fact: Fact) -> None:
        self.clock = fact.at
        match fact:
            case Task():
                self.tasks[fact.client] = self.activated[fact.client] = fact
                self.members.setdefault(fact.client, Member())
                self.next_task = fact.id + 1
                if self.began is None:
                    self.began = self.opened = fact.at
            case TaskDropped():
                del self.tasks[fact.client]
                self.members[fact.client].discarded += fact.cause != "skipped"
            case Update():
                self._accept(fact)
            case RoundClosed():
                self._note_peaks(fact)
                self.version, self.opened = fact.round, fact.at
                self.buffer, self.activated = [], {}
                self.usual_freshness += (1 - _FRESHNESS_MEMORY) * (
                    fact.freshness - self.usual_freshness
                )
                self.bytes_up, self.bytes_down = fact.bytes_up, fact.bytes_down
            case Ended():
                self.ended, self.tasks = fact, {}
            case Restarted():
                self.ended = None  # the new settings decide whether it is still over
                self.next_task += _TASK_IDS_SKIPPED

    def _note_peaks(self, closed: RoundClosed) -> None:
        norms = {task.id: update.norms for task, update in self.buffer}
        for share in closed.shares:
            peaks = self.members[share.client].peaks
            for section, norm in norms[share.task].items() if share.weight else ():
                peaks[section] = max(peaks.get(section, 0), norm * share.shrink.get(section, 1))

    def _accept(self, update: Update) -> None:
        task = self.tasks.pop(update.client)
        self.buffer.append((task, update))
        self.updates += 1
        member = self.members[update.client]
        member.updates += 1
        member.last_task, member.last_round = task.id, self.version + 1
        member.last_version, member.examples = update.version, update.examples
        member.norms = member.norms | update.norms

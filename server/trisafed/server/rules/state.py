"""What a run remembers across restarts, and how each fact changes it."""

from dataclasses import dataclass, field

from trisafed.server.rules.facts import (
    Ended,
    Fact,
    Paused,
    Restarted,
    RoundClosed,
    RoundOpened,
    Section,
    Task,
    TaskDropped,
    Update,
    Work,
    trained_norm,
)

# Grants are not synced to disk, so a power cut can forget a few. Their ids must not come back.
_TASK_IDS_SKIPPED = 1_000_000
_MEMORY = 0.9
_LARGEST_LEAP = 10  # so that one faulty update is soon forgotten


@dataclass
class Member:
    """A client that has had a task."""

    number: int = 0  # how many had one before it
    updates: int = 0
    discarded: int = 0
    answered: bool = False  # whether it has ever sent an update, or given a task back
    rolled_back: int | None = None  # the last of its tasks that a roll-back took away
    novelty: float = 0  # half of the SRE, or of the novelty, with which it got its last task
    last_task: int | None = None  # this and what follows describe its last accepted update
    last_round: int = 0
    last_version: int = -1
    examples: int = 0
    absence: int = 1  # rounds since the one before
    work: Work = field(default_factory=Work)
    took: float = 0  # seconds from grant to arrival
    norms: dict[Section, float] = field(default_factory=dict)
    first_norms: dict[Section, float] = field(default_factory=dict)  # which no fault has swayed
    peak_norm: float = 0
    sketch: tuple[float, ...] = ()
    overheads: tuple[float, ...] = ()  # of its last few tasks: the seconds not spent on steps
    refused: bool = False  # whether its last upload was
    limited: str = ""  # why the guard limited its last update
    counted: int = 0  # the examples that it then counted as
    outliers: int = 0  # its updates that were far larger than the others'
    distrusted_at: float = 0  # the norm with which it lost the guard's trust

    @property
    def is_heard(self) -> bool:
        return self.answered or self.updates > 0

    @property
    def stood_still(self) -> bool:
        """Whether its last update is known to have changed no weight, after a whole pass."""
        return bool(self.norms) and self.work.passes >= 1 and not trained_norm(self.norms)


@dataclass
class State:
    version: int = 0  # the number of closed rounds
    next_task: int = 1
    clock: float = 0
    began: float | None = None
    opened: float = 0  # when the open round began
    ended: Ended | None = None
    paused_at: float | None = None
    private_rounds: int = 0  # a roll-back gives none of them back
    private_round_is_open: bool = False
    tasks: dict[str, Task] = field(default_factory=dict)  # open ones, by client
    activated: dict[str, Task] = field(default_factory=dict)  # granted in the open round
    buffer: list[tuple[Task, Update]] = field(default_factory=list)
    members: dict[str, Member] = field(default_factory=dict)
    updates: int = 0
    examples: int = 0  # that the members hold
    trained: float = 0  # examples, counted once for each pass
    tasks_done: float = 0  # updates, where one that was cut short counts by its share of a pass
    is_adaptive: bool = False  # whether any client's optimizer has been
    round_seconds: float = 0  # how long the last round took
    turnaround: float = 0  # seconds from the last round's close to the next grant
    moves: dict[int, float] = field(default_factory=dict)  # each group's usual norm in an update
    bytes_up: int = 0
    bytes_down: int = 0

    def apply(self, fact: Fact) -> None:
        self.clock = fact.at
        match fact:
            case Task():
                if not self.activated and self.version:
                    self.turnaround = fact.at - self.opened
                self.tasks[fact.client] = self.activated[fact.client] = fact
                member = self.members.setdefault(fact.client, Member(len(self.members)))
                member.novelty = max(member.novelty, fact.sre or 0) / 2
                self.next_task = fact.id + 1
                if self.began is None:
                    self.began = self.opened = fact.at
            case TaskDropped():
                task = self.tasks.pop(fact.client)
                self.members[fact.client].discarded += fact.cause != "skipped"
                self.members[fact.client].refused |= fact.cause == "refused"
                self.members[fact.client].answered |= fact.cause in ("skipped", "refused")
                if fact.cause == "rolled back":
                    self.members[fact.client].rolled_back = task.id
            case Update():
                self._accept(fact)
            case RoundOpened():
                self.private_round_is_open, self.opened = True, fact.at
            case RoundClosed():
                self._close(fact)
            case Ended():
                self._deduct_pause(fact.at)
                self.ended, self.tasks, self.paused_at = fact, {}, None
            case Paused(paused=True):
                self.paused_at = fact.at
            case Paused():
                self._deduct_pause(fact.at)
                self.paused_at = None
            case Restarted():
                self.ended = None  # the new settings decide whether it is still over
                self.next_task += _TASK_IDS_SKIPPED
                if self.private_rounds or self.private_round_is_open:
                    self._begin_round_again(fact.at)

    def _close(self, closed: RoundClosed) -> None:
        self._note_verdicts(closed)
        self._deduct_pause(closed.at)
        for task, _ in self.buffer if closed.restores is not None else ():
            self.members[task.client].discarded += 1
        self.round_seconds = closed.at - self.opened
        self.version, self.opened = closed.round, closed.at
        self.buffer, self.activated = [], {}
        self.private_rounds += bool(closed.noise)
        self.private_round_is_open = False
        self.bytes_up, self.bytes_down = closed.bytes_up, closed.bytes_down

    def _deduct_pause(self, now: float) -> None:
        """A pause counts towards no time limit."""
        if self.paused_at is None:
            return
        if self.began is not None:
            self.began += now - self.paused_at
            self.opened += now - self.paused_at
        self.paused_at = now

    def _begin_round_again(self, now: float) -> None:
        """The clock goes on from the last fact, whose time may depend on a client's data."""
        if self.began is not None:
            self.began += now - self.opened
        self.opened = now
        if self.paused_at is not None:
            self.paused_at = now

    def _note_verdicts(self, closed: RoundClosed) -> None:
        updates = {task.id: update for task, update in self.buffer}
        for share in closed.shares:
            member = self.members[share.client]
            member.limited, member.counted = share.limited, share.examples * bool(share.limited)
            member.outliers += share.is_outlier
            member.sketch = updates[share.task].sketch
            member.peak_norm = max(member.peak_norm, trained_norm(member.norms))
            was = member.distrusted_at or trained_norm(member.norms)
            member.distrusted_at = was if share.distrusted else 0

    def _accept(self, update: Update) -> None:
        task = self.tasks.pop(update.client)
        self.buffer.append((task, update))
        self.updates += 1
        member = self.members[update.client]
        member.updates += 1
        member.absence = self.version + 1 - member.last_round or member.absence
        self.examples += update.examples - member.examples
        self.trained += update.examples * update.work.passes
        self.tasks_done += min(1, update.work.passes)
        self.is_adaptive |= update.work.adaptive
        member.refused = False
        member.work, member.took = update.work, update.at - task.at
        member.overheads = (*member.overheads[-2:], max(0, member.took - update.work.seconds))
        member.last_task, member.last_round = task.id, self.version + 1
        member.last_version, member.examples = update.version, update.examples
        member.norms = member.norms | update.norms
        moved = {section: norm for section, norm in update.norms.items() if norm}
        member.first_norms = moved | member.first_norms
        for index, move in update.moves.items():
            usual = self.moves.get(index) or move
            self.moves[index] = usual + (1 - _MEMORY) * (min(move, _LARGEST_LEAP * usual) - usual)

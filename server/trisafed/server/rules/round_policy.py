"""When a round closes: by a count of updates, or by a deadline."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from statistics import median_high
from typing import NamedTuple

from trisafed.common.settings import Selection, Settings
from trisafed.server.rules.facts import Task
from trisafed.server.rules.guard import GUARDED_FLEET
from trisafed.server.rules.limits import Limits
from trisafed.server.rules.roster import Roster
from trisafed.server.rules.state import State

_ROBUST_BUFFER = 10  # in a smaller round, chance often puts the hostile in the majority
_EARLY_SHARE, _SETTLING_SHARE = 0.5, 0.98
_GRACE = 1.25
_LOOKS_IN_A_ROUND = 100
_OVERDUE = 3  # times as long as a task should take
_SLACK_SECONDS = 1  # any process can be held up for so long


class _End(NamedTuple):
    at: float  # when a task's update came, or is given up on
    examples: float
    is_on_time: bool


def _when_in(share: float, ends: Sequence[_End]) -> float:
    """When this share of the examples is in. The ends are in order."""
    totals = list(accumulate(end.examples for end in ends))
    return ends[bisect_left(totals, share * totals[-1])].at


class RoundPolicy:
    """A barrier, or with a size, FedBuff's buffer."""

    def __init__(self, settings: Settings, state: State, size: int | None) -> None:
        self._state, self._schedule = state, settings.schedule
        self.size = size or math.inf  # so many updates close a round

    def deadline(self) -> float:
        """When the open round closes with what it has."""
        if not self._state.buffer:
            return math.inf
        return self._state.opened + (self._schedule.round_seconds or math.inf)

    def slots_taken(self, contributors: int) -> int:
        """By the clients that are done with the open round."""
        return contributors if self._schedule.synchronous else 0

    def may_start_tasks(self) -> bool:
        return True

    def unheard(self) -> set[str]:
        """The clients that the round waits for, however long they take."""
        return set()

    def coverage(self) -> float:
        """The share of its step that a round takes if the run's end cuts it short."""
        return 1


class DeadlinePolicy(RoundPolicy):
    """A round's clients start together, and it waits for those that hold enough of their data.

    Early in a run half of the data is enough, so slow clients hold nobody up. Later it takes nearly
    all, or the model would settle where the quick ones are.
    """

    def __init__(self, settings: Settings, state: State, roster: Roster, limits: Limits) -> None:
        super().__init__(settings, state, None)
        self._roster, self._limits = roster, limits
        # Another selector may leave clients out on purpose.
        self._gives_all_a_turn = settings.selection.name == Selection().name
        self._worked_out: tuple[object, float] = None, math.inf

    def deadline(self) -> float:
        state, training = self._state, len(self._roster.training)
        if not (state.buffer and training) or self.unheard():
            return super().deadline()
        # Working it out looks at every task, so a round of thousands does so once for each 1%.
        stride = (len(state.buffer) + training) // _LOOKS_IN_A_ROUND
        key = (state.opened, stride, training // (stride or 1))
        if stride < 2 or key != self._worked_out[0]:
            self._worked_out = key, self._enough_have_answered()
        return min(self._worked_out[1], super().deadline())

    def _enough_have_answered(self) -> float:
        ends, share = sorted(self._ends()), self._share()
        # Late updates alone would overshoot, and closing on them would make the others late too.
        on_time = [end for end in ends if end.is_on_time]
        end = max(_when_in(share, ends), _when_in(share, on_time or ends))
        began = max(self._state.opened, min(task.at for task, _ in self._state.buffer))
        # Those who are nearly done are worth a moment more.
        length = max(task.length for task, _ in self._state.buffer)
        enough = began + _GRACE * max(end - began, length)
        return min(enough, ends[-1].at)

    def slots_taken(self, contributors: int) -> int:
        return 0 if self.unheard() & self._roster.free else contributors

    def may_start_tasks(self) -> bool:
        return self._limits.has_time_for_a_round()

    def unheard(self) -> set[str]:
        if not self._limits.is_half_counted():
            return set()
        unheard = self._roster.unheard
        return unheard if self._gives_all_a_turn else unheard & self._roster.training.keys()

    def coverage(self) -> float:
        arrived = sum(self._examples(task.client, 1) for task, _ in self._state.buffer)
        return min(1, arrived / sum(end.examples for end in self._ends()))

    def _share(self) -> float:
        state = self._state
        if state.updates < GUARDED_FLEET <= len(self._roster.able):
            return 1  # a faulty client is often the first to answer, with nobody to compare it with
        # It takes the others together to outvote one that the guard has limited.
        is_contested = any(state.members[task.client].limited for task, _ in state.buffer)
        return _SETTLING_SHARE if is_contested or self._limits.is_settling() else _EARLY_SHARE

    def _ends(self) -> Iterator[_End]:
        buffer, version = self._state.buffer, self._state.version
        usual = median_high(update.examples for _, update in buffer)
        slowest = max(update.at - task.at for task, update in buffer)
        for task, update in buffer:
            yield _End(update.at, self._examples(task.client, usual), task.version == version)
        for task in self._roster.training.values():
            examples = self._examples(task.client, usual)
            expected = self._expected(task, slowest, examples / usual)
            due = task.at + _OVERDUE * expected + _SLACK_SECONDS
            if due > self._state.opened:  # or an earlier round has given up on it
                yield _End(due, examples, task.version == version)

    def _expected(self, task: Task, slowest: float, times_the_data: float) -> float:
        if took := self._state.members[task.client].took:
            return max(took, task.length)
        return min(slowest * max(1, times_the_data), self._schedule.slot_seconds)

    def _examples(self, name: str, usual: float) -> float:
        member, present = self._state.members[name], self._roster.present.get(name)
        return member.counted or member.examples or (present and present.report.examples) or usual


def round_policy(settings: Settings, state: State, roster: Roster, limits: Limits) -> RoundPolicy:
    if settings.rounds_have_deadlines:
        return DeadlinePolicy(settings, state, roster, limits)
    schedule = settings.schedule
    size = schedule.buffer or (None if schedule.synchronous else _ROBUST_BUFFER)
    return RoundPolicy(settings, state, size)

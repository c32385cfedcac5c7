"""Tasks of equal time: how long they are, from the measured steps and transfers."""

from collections.abc import Sequence
from statistics import fmean, median

from trisafed.server.rules.state import Member, State

_FIRST_LENGTH = 0.5  # seconds, until something has been measured
# A task lasts so many times its waste. A young model gains most from frequent rounds.
_FIRST_RATIO, _LAST_RATIO, _ROUNDS_FOR_ONE_MORE = 3, 7, 10
_SLOWEST_STEP = 4  # times the median. A slower client is late, rather than everyone's task longer.
_LEAST_TRAINING = 0.25  # of the length, for a client on a slow link


def task_length(members: Sequence[Member], state: State) -> float:
    """The seconds from a grant to the update's arrival. 0 if tasks have to make whole passes.

    Short tasks keep clients from drifting apart, so they are as short as their waste allows: the
    transfers, the server's step, and the half of a training step that no longer fits.
    """
    if not (heard := [member for member in members if member.took]):
        return _FIRST_LENGTH
    if not all(member.work.steps for member in heard):
        return 0  # beside whole passes, a few steps would count for next to nothing
    warm = [member for member in heard if len(member.overheads) > 1]
    steps = [member.work.seconds / member.work.steps for member in warm or heard]
    overhead = median(map(_overhead, warm or heard))
    slowest = _SLOWEST_STEP * median(steps)
    half_step = fmean(min(step, slowest) for step in steps) / 2
    ratio = min(_FIRST_RATIO + state.version / _ROUNDS_FOR_ONE_MORE, _LAST_RATIO)
    length = ratio * (overhead + state.turnaround + half_step)
    # A first task may have gone on imports and compiling, which must not be multiplied.
    return length if warm else min(length, overhead + 2 * _FIRST_LENGTH)


def training_seconds(length: float, member: Member | None, others: Sequence[Member]) -> float:
    """What its transfers leave a client of the task's length."""
    known = [member] if member and member.overheads else [m for m in others if m.overheads]
    overhead = median(map(_overhead, known)) if known else 0
    return max(length - overhead, _LEAST_TRAINING * length)


def _overhead(member: Member) -> float:
    """A first download, or a score between two tasks, is no guide to the next task."""
    return min(member.overheads)

"""Which way a series of scores is going. It takes more to change the answer than to keep it."""

from collections import deque
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean, linear_regression, median, pstdev

_BLOCK = 20  # a point is the mean of a block of scores, which holds one in so many of those so far
_FEWEST = 4  # points that can show a gain or a collapse
_FEWEST_FLAT = 8  # and those that can show anything else
_WIDEST = 8  # points in a window
_NOTICEABLE = 0.005  # of the score
_CLEAR = 3  # standard errors
_CONFIRMING = 3  # points in a row that it takes to change the answer
_COLLAPSE = 6  # standard deviations
_REMEMBERED = 40  # scores


@dataclass(frozen=True)
class Reading:
    direction: int  # 1 for better, -1 for worse, 0 for a change within the noise
    before: float
    after: float
    since: int  # the round


class Trend:
    """Takes each score once, so its answer depends on the scores and not on when it was asked."""

    def __init__(self, sign: int) -> None:
        self._sign = sign
        self._reading: Reading | None = None
        self._best = -float("inf")
        self.start_afresh()

    def start_afresh(self) -> None:
        """Later scores are not compared with earlier ones. The answer stands until they tell."""
        self._points: list[tuple[int, float]] = []
        self._block: list[float] = []
        self._fallen: list[tuple[int, float]] = []  # the newest scores, while they are far worse
        self._recent: deque[float] = deque(maxlen=_REMEMBERED)
        self._count = self._dissent = 0
        self._low, self._high, self._floor = float("inf"), -float("inf"), -float("inf")

    @property
    def reading(self) -> Reading | None:
        if self._fallen:
            since, before = self._points[-1]
            return Reading(-1, before, self._fallen[-1][1], since)
        return self._reading

    def add(self, round_number: int, value: float) -> None:
        if self._sign * value > self._best:
            self._best = self._sign * value
            if (was := self._reading) and was.direction < 0:  # whatever the windows still hold
                self._reading = Reading(1, was.after, value, was.since)
                self.start_afresh()
        if self._sign * value >= self._floor:
            self._fallen = []
            self._take(round_number, value)
            return
        self._fallen.append((round_number, value))
        if len(self._fallen) == _CONFIRMING:  # so it was no outlier
            self._reading, fallen = self.reading, self._fallen
            self.start_afresh()
            for score in fallen:
                self._take(*score)

    def _take(self, round_number: int, value: float) -> None:
        self._count += 1
        self._block.append(value)
        self._recent.append(value)
        if len(self._block) < self._count // _BLOCK:
            return
        self._low, self._high = min(self._low, *self._block), max(self._high, *self._block)
        self._points.append((round_number, fmean(self._block)))
        self._block = []
        if len(self._points) >= _FEWEST:
            self._judge()

    def _judge(self) -> None:
        """The last third of the points against the third before."""
        width = max(2, min(_WIDEST, len(self._points) // 3))
        values = [value for _, value in self._points]
        before, after = fmean(values[-2 * width : -width]), fmean(values[-width:])
        found = Reading(0, before, after, self._points[-2 * width][0])
        span, gain = self._high - self._low, self._sign * (after - before)
        # A score with a large constant in it improves all the same, but raises no alarm.
        slight = _NOTICEABLE * (min(span, abs(after)) if gain > 0 else abs(after))
        jitter = _noise(values[-3 * width :]) * (2 / width) ** 0.5
        error = max(jitter, _wander(values[-2 * width :]))
        fall = max(_COLLAPSE * _noise(list(self._recent)), span / 4, abs(after) / 10)
        self._floor = min(self._sign * after, self._sign * values[-1]) - fall

        held = self._reading.direction if self._reading else None
        direction = (gain > 0) - (gain < 0)
        # A quick start is over before there are points enough to show it between two windows.
        climbed = self._sign * (after - fmean(values[:width])) > _COLLAPSE * error
        is_going_on = direction == held or (held is None and climbed and direction > 0)
        needed = slight if is_going_on else max(2 * slight, _CLEAR * error)
        if abs(gain) <= needed:
            direction = 0
        may_yet_show = held is None and gain > max(slight, error / 2) and width < _WIDEST
        if direction < 1 and (may_yet_show or len(values) < _FEWEST_FLAT):
            return
        self._dissent = 0 if direction == held else self._dissent + 1
        is_reversal = direction * (held or 0) < 0
        if held in (None, direction) or is_reversal or self._dissent >= _CONFIRMING:
            self._reading, self._dissent = replace(found, direction=direction), 0
        elif held == 0:
            self._reading = found


def _wander(values: list[float]) -> float:
    """How far they stray from a straight line. Neighbours err alike, so a mean is no surer."""
    slope, _ = linear_regression(range(len(values)), values)
    return pstdev(value - slope * index for index, value in enumerate(values))


def _noise(values: list[float]) -> float:
    """One value's standard deviation. A steady climb is no noise, nor is a single leap."""
    steps = [b - a for a, b in pairwise(values)]
    usual = median(steps)
    # Few values often lie close together by chance.
    return 1.05 * median(abs(step - usual) for step in steps) * (1 + 4 / len(steps))

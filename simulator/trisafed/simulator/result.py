"""What a simulated run came to."""

from dataclasses import dataclass
from statistics import pstdev
from typing import Any

from trisafed.common.errors import TrisaFedError
from trisafed.server.rules.metrics import sign_of

_HELD_FOR = 3  # scores in a row
_LAST_SHARE = 0.2


@dataclass(frozen=True)
class Point:
    seconds: float
    round: int
    bytes_up: int
    bytes_down: int
    metrics: dict[str, float]

    @property
    def traffic(self) -> int:
        return self.bytes_up + self.bytes_down

    def row(self) -> dict[str, float]:
        return self.metrics | {key: value for key, value in vars(self).items() if key != "metrics"}


@dataclass(frozen=True)
class Result:
    ended: str
    metric: str
    goal: str | None
    final: Point  # the whole run's time and bytes, and its model's score on all of the test data
    curve: list[Point]
    updates: list[int]  # by device
    discarded: int  # tasks lost to drop-outs, or refused
    epsilon: float | None
    model_round: int  # the last round, or the best one if a score ended the run
    question: str = ""  # what has to be settled before a target can be applied to the metric

    @property
    def scores(self) -> list[Point]:
        """A run may end before its first score is due."""
        return self.curve or [self.final]

    def reached(self, target: float | None, after: float = 0) -> Point | None:
        """The first score from which the target held for three in a row, or to the end."""
        if target is None:
            return None
        if self.question:
            raise TrisaFedError(f"cannot tell whether the target was reached: {self.question}")
        sign = sign_of(self.metric, self.goal)
        curve = [point for point in self.scores if point.seconds >= after]
        good = [
            sign * (point.metrics.get(self.metric, -sign * 1e300) - target) >= 0 for point in curve
        ]
        return next(
            (point for at, point in enumerate(curve) if all(good[at : at + _HELD_FOR])), None
        )

    @property
    def swing(self) -> float:
        """The standard deviation of the scores in the last fifth of the run."""
        last = self.curve[-max(2, round(_LAST_SHARE * len(self.curve))) :]
        return pstdev([p.metrics[self.metric] for p in last if self.metric in p.metrics] or [0])

    def summary(self, target: float | None) -> dict[str, Any]:
        reached = self.reached(target)
        return {
            "accuracy": None,
            **self.final.metrics,
            "rounds": self.final.round,
            "seconds": self.final.seconds,
            "bytes_up": self.final.bytes_up,
            "bytes_down": self.final.bytes_down,
            "updates": sum(self.updates),
            "discarded": self.discarded,
            "swing": self.swing,
            "seconds_to_target": reached and reached.seconds,
            "rounds_to_target": reached and reached.round,
            "bytes_to_target": reached and reached.traffic,
            "epsilon": self.epsilon,
            "ended": self.ended,
            "model_round": self.model_round,
        }

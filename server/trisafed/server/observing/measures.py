"""The metric by which each source of figures is judged, and its value for the present model."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from trisafed.common.settings import Evaluation, Settings
from trisafed.common.text import metric_list
from trisafed.server.observing.record import Json, Record
from trisafed.server.rules.metrics import kind_of, sign_of
from trisafed.server.rules.scoreboard import Scoreboard
from trisafed.server.rules.scores import Score, Spread


@dataclass(frozen=True, eq=False)
class Measure:
    source: str  # server, clients or training
    name: str | None  # the one that decides, if that is certain
    sign: int  # 0 if its direction is not known
    question: str  # what the user has to settle before a score can be judged
    round: int | None  # None if all its figures are of models that a roll-back undid
    metrics: dict[str, float]

    @property
    def value(self) -> float | None:
        return self.metrics.get(self.name or "")

    @property
    def label(self) -> str:
        return f"{'Training' if self.source == 'training' else 'The'} {self.name}"

    @property
    def is_share(self) -> bool:
        return kind_of(self.name or "") == "accuracy" and 0 <= (self.value or 0) <= 1

    def written(self, value: float) -> str:
        return f"{value:.1%}" if self.is_share else f"{value:.4g}"

    def in_words(self) -> str:
        if self.value is None:
            return metric_list(self.metrics) or "no usable metric"
        return f"{self.name} {self.written(self.value)}"


def measures(record: Record) -> list[Measure]:
    """Scores come before what clients report of their training."""
    found = []
    training = record.last if record.last.get("metrics") else None
    for source, report in (record.latest_scores | {"training": training}).items():
        if known := report or record.score(source, record.round):
            name, sign, question = decider(record, source, known)
            number, metrics = (report["round"], usable(report)) if report else (None, {})
            found.append(Measure(source, name, sign, question, number, metrics))
    return found


def usable(report: Json) -> dict[str, float]:
    metrics = report["metrics"].items()
    return {name: value for name, value in metrics if value is not None and math.isfinite(value)}


def decider(record: Record, source: str, report: Json) -> tuple[str | None, int, str]:
    """The metric, its sign, and what has to be settled first, just as the run itself sees them."""
    chosen, goal = record.setting("evaluation.metric"), record.setting("evaluation.goal")
    if source == "training" and chosen not in report["metrics"]:
        chosen = goal = None  # they are meant for scores
    spread = report.get("spread", {})
    counts = tuple((name, spread.get(name, {}).get("clients", 0)) for name in report["metrics"])
    unusable = tuple(report.get("unusable", ()))
    name, sign, question = _decider(counts, unusable, report.get("clients", 0), chosen, goal)
    return name, sign, "" if source == "training" else question


@lru_cache(maxsize=64)  # it is asked for every round of a long history, and values play no part
def _decider(
    counts: tuple[tuple[str, int], ...],
    unusable: tuple[str, ...],
    clients: int,
    chosen: str | None,
    goal: Literal["max", "min"] | None,
) -> tuple[str | None, int, str]:
    spread = {name: Spread(0, 0, 0, count) for name, count in counts}
    metrics, lacking = dict.fromkeys(spread, 0.0), {name: [""] for name in unusable}
    score = Score(0, 0, "clients", 0, metrics, clients, spread, unusable=lacking)
    board = Scoreboard(Settings(evaluation=Evaluation(metric=chosen, goal=goal)), "clients")
    name, question = board.metric(score), board.question_about(score)
    return name, sign_of(name, goal) if name and not question else 0, question

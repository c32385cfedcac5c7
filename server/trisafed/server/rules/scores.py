"""Scores of the model: gathering them from clients, and stopping on them."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from trisafed.common.settings import Settings
from trisafed.server.rules.guard import believed
from trisafed.server.rules.state import State
from trisafed.server.rules.weighting import mean_metrics

_MORE_DATA = 1.25  # times the best score's examples, from which a score replaces it
_SAME_DATA = 0.02
_DECLINING_SCORES = 2
_WHOLE_FLEET = 0.9
_CLEARLY = 0.05  # of the best score
_LOWER_IS_BETTER = re.compile(r"loss|err|perplex|entropy|(?<![a-z])(r?mse|mae|mape|nll|ppl|[wc]er)")


def sign_of(metric: str, goal: str | None) -> int:
    """1 if more is better."""
    guess = "min" if _LOWER_IS_BETTER.search(metric.lower()) else "max"
    return 1 if (goal or guess) == "max" else -1


@dataclass(frozen=True)
class Spread:
    deviation: float
    low: float
    high: float


@dataclass(frozen=True)
class Score:
    round: int
    seconds: float  # from the start of training to the close of that round
    source: Literal["server", "clients"]
    examples: int
    metrics: dict[str, float]
    clients: int = 0
    spread: dict[str, Spread] = field(default_factory=dict)
    data_share: float = 0  # of all training data, that the clients who scored hold


def _standard_error(score: Score) -> float:
    """Of its accuracy, if that is a share of a known number of examples."""
    share = score.metrics["accuracy"]
    return math.sqrt(share * (1 - share) / score.examples) if 0 < share < 1 <= score.examples else 0


@dataclass
class Survey:
    """Clients scoring one version on their held-out data."""

    round: int
    seconds: float
    deadline: float
    waiting: set[str]
    answers: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    names: set[str] = field(default_factory=set)  # of those who gave them

    def answer(self, name: str, examples: int, metrics: dict[str, float]) -> None:
        if name in self.waiting and examples and metrics:
            self.answers.append((examples, metrics))
            self.names.add(name)
        self.waiting.discard(name)

    def is_over(self, now: float) -> bool:
        return not self.waiting or now >= self.deadline

    def result(self, state: State) -> Score | None:
        if not self.answers:
            return None
        counts = sorted(examples for examples, _ in self.answers)
        # Of three or more, the largest count is compared with the rest.
        largest = believed(counts[-1], counts[:-1] if len(counts) > 2 else ())
        answers = [(largest if n == counts[-1] else n, metrics) for n, metrics in self.answers]
        means = mean_metrics(answers)
        variances = mean_metrics(
            (examples, {key: (value - means[key]) ** 2 for key, value in metrics.items()})
            for examples, metrics in answers
        )
        spread = {}
        for key in means:
            values = [metrics[key] for _, metrics in self.answers if key in metrics]
            spread[key] = Spread(math.sqrt(variances[key]), min(values), max(values))
        examples = sum(examples for examples, _ in answers)
        members = (member for name, member in state.members.items() if name in self.names)
        data_share = sum(m.examples for m in members if not m.limited) / (state.examples or 1)
        count = len(self.answers)
        return Score(
            self.round, self.seconds, "clients", examples, means, count, spread, data_share
        )


class Scoreboard:
    """The best score so far, whether it is time to stop, and whether the model has got worse."""

    def __init__(self, settings: Settings, source: str) -> None:
        self.source = source  # whose scores decide
        self.best: Score | None = None
        self._since_best: list[Score] = []
        self._evaluation, self._stop = settings.evaluation, settings.stop

    def restore(self, best: Score | None, since: Iterable[Score]) -> None:
        self.best, self._since_best = best, list(since)

    def metric(self, score: Score) -> str:
        usual = [key for key in ("accuracy", "loss") if key in score.metrics]
        return self._evaluation.metric or [*usual, *sorted(score.metrics), "loss"][0]

    def _sign(self, metric: str) -> int:
        return sign_of(metric, self._evaluation.goal)

    def is_best(self, score: Score) -> bool:
        metric = self.metric(score)
        if score.source != self.source or metric not in score.metrics:
            return False
        if self.best is None or self.best.source != self.source or metric not in self.best.metrics:
            return True
        if score.examples > _MORE_DATA * self.best.examples > 0:
            return True  # more clients have joined, and the old best was judged without them
        gain = self._sign(metric) * (score.metrics[metric] - self.best.metrics[metric])
        if self._loss_breaks_ties(score, self.best) and abs(gain) <= _standard_error(self.best):
            return score.metrics["loss"] < self.best.metrics["loss"]
        return gain > 0

    def record(self, score: Score) -> None:
        if self.is_best(score):
            self.best, self._since_best = score, []
        elif score.source == self.source:
            self._since_best.append(score)

    def has_declined(self) -> bool:
        """Whether the run should end with its best model, as the latest are clearly worse."""
        best, latest = self.best, self._since_best[-_DECLINING_SCORES:]
        if self._evaluation.deliver == "last" or not best or len(latest) < _DECLINING_SCORES:
            return False
        # A site's own score falls, and rightly, as the model learns from the others.
        if any(s.source == "clients" and s.data_share < _WHOLE_FLEET for s in (best, *latest)):
            return False
        return all(self._is_clearly_worse(score, best) for score in latest)

    def _is_clearly_worse(self, score: Score, best: Score) -> bool:
        metric = self.metric(score)
        # A newcomer's data, or new data, makes the score worse and the model better.
        is_same_data = math.isclose(score.examples, best.examples, rel_tol=_SAME_DATA)
        is_comparable = is_same_data and score.clients == best.clients and metric in best.metrics
        # The direction of any other metric is a guess, which must not pick the model.
        is_known = metric in ("accuracy", "loss") or self._evaluation.goal
        if not (is_comparable and is_known and metric in score.metrics):
            return False
        margin = 2 * _standard_error(best) if metric == "accuracy" else 0
        return self._falls(metric, best, score, margin) or (
            self._loss_breaks_ties(score, best) and self._falls("loss", best, score)
        )

    def _falls(self, metric: str, best: Score, score: Score, margin: float = 0) -> bool:
        was, now = best.metrics[metric], score.metrics[metric]
        return self._sign(metric) * (was - now) > (margin or _CLEARLY * abs(was))

    def _loss_breaks_ties(self, score: Score, other: Score) -> bool:
        """Accuracies may differ by chance alone, as they do with a rare class."""
        is_chosen = (
            self._evaluation.metric or self._evaluation.goal or self._stop.target is not None
        )
        return not is_chosen and {"accuracy", "loss"} <= score.metrics.keys() & other.metrics

    def reason_to_stop(self) -> str | None:
        if self.best is None or (metric := self.metric(self.best)) not in self.best.metrics:
            return None
        target, plateau = self._stop.target, self._stop.plateau
        if target is not None and self._sign(metric) * (self.best.metrics[metric] - target) >= 0:
            return f"{metric} reached {target:g} in round {self.best.round}"
        if plateau and len(self._since_best) >= plateau:
            return (
                f"{metric} has not improved in the {plateau} scores since round {self.best.round}"
            )
        return None

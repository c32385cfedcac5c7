"""Which model is the best, whether it is time to stop, and whether the model has got worse."""

import math
from collections.abc import Iterable

import numpy as np

from trisafed.common.errors import TrisaFedError
from trisafed.common.settings import Settings
from trisafed.common.text import listed
from trisafed.server.rules.metrics import deciding_metric, kind_of, sign_of
from trisafed.server.rules.scores import Score

_MORE_DATA = 1.25  # times the best score's examples, from which a score replaces it
_SAME_DATA = 0.02
_DECLINING_SCORES = 2
_WHOLE_FLEET = 0.9
_CLEARLY = 0.05  # of the best score
_JITTER_SCORES = 20
_JITTER_MARGIN = 3  # times the median second difference, which makes 5 standard deviations
_ROUNDING = 1e-6
_NAMES_SHOWN = 12


class Scoreboard:
    """A score decides nothing unless its metric and that metric's direction are certain."""

    def __init__(self, settings: Settings, source: str) -> None:
        self.source = source  # whose scores decide
        self.best: Score | None = None
        self.question = ""  # what the user has to settle before the latest score can decide
        self._since_best: list[Score] = []
        self._evaluation, self._stop = settings.evaluation, settings.stop

    def restore(self, best: Score | None, since: Iterable[Score]) -> None:
        self.best = best if best and not self.question_about(best) else None
        self._since_best = []
        for score in since:
            if not self.reason_to_stop() and self.is_best(score):
                self.best = None  # it was chosen by another metric, or in the other direction
                return
            self._since_best.append(score)

    def metric(self, score: Score) -> str | None:
        # One site's own metric must not decide for all.
        rare = {
            key for key, spread in score.spread.items() if 0 < 2 * spread.clients < score.clients
        }
        common = [name for name in score.names if name not in rare or name in score.unusable]
        chosen = self._evaluation.metric
        return deciding_metric(score.names if chosen else common, chosen)

    def is_best(self, score: Score) -> bool:
        metric, best = self.metric(score), self.best
        if score.source != self.source or metric not in score.metrics:
            return False
        if self.question_about(score):
            return False
        if best is None or best.source != self.source or metric not in best.metrics:
            return True
        if score.examples > _MORE_DATA * best.examples > 0:
            return True  # more clients have joined, and the old best was judged without them
        if len(score.unusable.get(metric, ())) > len(best.unusable.get(metric, ())):
            return False  # a mean without the site on which the model fails would flatter it
        gain = self._gain(metric, best, score)
        if (loss := self._tie_breaker(metric, best, score)) and abs(gain) <= _error(best, metric):
            return self._gain(loss, best, score) > 0
        return gain > 0

    def record(self, score: Score) -> None:
        if score.source != self.source:
            return
        self.question = self.question_about(score)
        if self.is_best(score):
            self.best, self._since_best = score, []
        else:
            self._since_best.append(score)

    def require_answer(self) -> None:
        """A run that waits for a score to end it would otherwise train on past its best model."""
        if self.question and not self.best and (self._stop.plateau or self._has_target):
            raise TrisaFedError(f"no score can stop this run: {self.question}")

    def has_declined(self) -> bool:
        """Whether the run should end with its best model, as the latest are clearly worse."""
        best, latest = self.best, self._since_best[-_DECLINING_SCORES:]
        if self._evaluation.deliver == "last" or not best or len(latest) < _DECLINING_SCORES:
            return False
        # A site's own score falls, and rightly, as the model learns from the others.
        if any(s.clients and s.data_share < _WHOLE_FLEET for s in (best, *latest)):
            return False
        return all(self._is_clearly_worse(score, best) for score in latest)

    def reason_to_stop(self) -> str | None:
        if not (self.best and (metric := self.metric(self.best)) in self.best.metrics):
            return None
        target, plateau = self._stop.target, self._stop.plateau
        if target is not None and self._sign(metric) * (self.best.metrics[metric] - target) >= 0:
            return f"{metric} reached {target:g} in round {self.best.round}"
        if plateau and len(self._since_best) >= plateau:
            return (
                f"{metric} has not improved in the {plateau} scores since round {self.best.round}"
            )
        return None

    @property
    def _has_target(self) -> bool:
        return self._stop.target is not None

    def question_about(self, score: Score, with_target: bool = False) -> str:
        metric, chosen = self.metric(score), self._evaluation.metric
        names = listed([f"'{name}'" for name in score.names], _NAMES_SHOWN)
        if metric is None:
            if chosen:
                return f"evaluation.metric is '{chosen}', but the scores have {names or 'none'}"
            return f"set evaluation.metric to the one that decides, of {names or 'none'}"
        if not self._sign(metric):
            return f"set evaluation.goal to max or min, to say whether more '{metric}' is better"
        is_obvious = chosen or kind_of(metric) == "accuracy"
        is_mixed = len({*map(sign_of, score.names)}) > 1
        if (with_target or self._has_target) and is_mixed and not is_obvious:
            return f"set evaluation.metric to the one that the target is for, of {names}"
        if not chosen and len(score.names) > 1 and self._sign(metric) == -sign_of(metric):
            return f"set evaluation.metric to the one that evaluation.goal is for, of {names}"
        return ""

    def _sign(self, metric: str) -> int:
        return sign_of(metric, self._evaluation.goal)

    def _gain(self, metric: str, best: Score, score: Score) -> float:
        return self._sign(metric) * (score.metrics[metric] - best.metrics[metric])

    def _is_clearly_worse(self, score: Score, best: Score) -> bool:
        if (metric := self.metric(best)) not in best.metrics:
            return False
        if metric not in score.metrics:
            return metric in score.unusable  # wherever it was scored
        # A newcomer's data, or new data, makes the score worse and the model better.
        is_same_data = math.isclose(score.examples, best.examples, rel_tol=_SAME_DATA)
        sites = [(s.clients, s.unusable.get(metric)) for s in (best, score)]
        if not is_same_data or sites[0] != sites[1]:
            return False
        return any(
            -self._gain(name, best, score) > self._margin(name, best)
            and not self._is_disputed(name, best, score)
            for name in filter(None, (metric, self._tie_breaker(metric, best, score)))
        )

    def _margin(self, metric: str, best: Score) -> float:
        """The best of many scores that jitter stands out by luck alone."""
        values = [
            s.metrics[metric] for s in self._since_best[-_JITTER_SCORES:] if metric in s.metrics
        ]
        bends = np.abs(np.diff(values, 2))  # which a steady decline has none of
        jitter = _JITTER_MARGIN * float(np.median(bends)) if len(bends) > 2 else 0
        return max(jitter, 2 * _error(best, metric) or _CLEARLY * abs(best.metrics[metric]))

    def _is_disputed(self, metric: str, best: Score, score: Score) -> bool:
        """A loss rises with overconfidence, even while the metric that it stands for improves."""
        if self._evaluation.metric or kind_of(metric) != "loss":
            return False
        others = (name for name in best.metrics.keys() & score.metrics if kind_of(name) != "loss")
        return any(sign_of(n) * (score.metrics[n] - best.metrics[n]) > _ROUNDING for n in others)

    def _tie_breaker(self, metric: str, best: Score, score: Score) -> str | None:
        """The loss, since accuracies may differ by chance alone, as they do with a rare class."""
        if self._evaluation.metric or self._evaluation.goal or self._has_target:
            return None
        losses = [name for name in best.metrics.keys() & score.metrics if kind_of(name) == "loss"]
        return deciding_metric(losses, None) if kind_of(metric) == "accuracy" else None


def _error(score: Score, metric: str) -> float:
    """The standard error of an accuracy that is a share of a known number of examples."""
    share = score.metrics[metric]
    is_share = kind_of(metric) == "accuracy" and 0 < share < 1 <= score.examples
    return math.sqrt(share * (1 - share) / score.examples) if is_share else 0

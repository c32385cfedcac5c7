"""Which model is the best, whether it is time to stop, and whether the model has got worse."""

import math
from collections.abc import Iterable

import numpy as np

from trisafed.common.errors import TrisaFedError
from trisafed.common.settings import Settings
from trisafed.common.text import listed
from trisafed.server.rules.metrics import deciding_metric, is_of_training, kind_of, sign_of
from trisafed.server.rules.scores import Score, on_common_sites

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
        if chosen := self._evaluation.metric:
            return deciding_metric(score.names, chosen)
        # One site's own metric must not decide for all, nor one that has never been finite.
        rare = {key for key, own in score.spread.items() if 0 < 2 * own.clients < score.clients}
        names = {*score.metrics.keys() - rare, *(self.best.metrics if self.best else ())}
        return deciding_metric([name for name in score.names if name in names] or score.names, None)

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
        best, score = on_common_sites(best, score)
        gain = self._gain(metric, best, score)
        if not self._doubts_accuracy(metric):
            return gain > 0
        is_tie = abs(gain) <= _error(best, metric)
        if loss := _loss_in(best, score):
            return self._gain(loss, best, score) > 0 or (gain > 0 and not is_tie)
        majority = sum(_votes(metric, best, score)) if is_tie else 0
        return (majority or gain) > 0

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
        loss = _loss_in(best, score) if self._doubts_accuracy(metric) else None
        return any(
            -self._gain(name, best, score) > self._margin(name, best)
            # A loss rises with overconfidence, and an accuracy falls as a rare class is learnt.
            and (self._evaluation.metric or 1 not in _votes(name, best, score))
            for name in filter(None, (metric, loss))
        )

    def _margin(self, metric: str, best: Score) -> float:
        """The best of many scores that jitter stands out by luck alone."""
        values = [
            s.metrics[metric] for s in self._since_best[-_JITTER_SCORES:] if metric in s.metrics
        ]
        bends = np.abs(np.diff(values, 2))  # which a steady decline has none of
        jitter = _JITTER_MARGIN * float(np.median(bends)) if len(bends) > 2 else 0
        return max(jitter, 2 * _error(best, metric) or _CLEARLY * abs(best.metrics[metric]))

    def _doubts_accuracy(self, metric: str) -> bool:
        """Unless the user has asked for it: with a rare class, to learn nothing scores well."""
        is_chosen = self._evaluation.metric or self._evaluation.goal or self._has_target
        return kind_of(metric) == "accuracy" and not is_chosen


def _loss_in(best: Score, score: Score) -> str | None:
    names = best.metrics.keys() & score.metrics
    return deciding_metric(
        [n for n in names if kind_of(n) == "loss" and not is_of_training(n)], None
    )


def _votes(metric: str, best: Score, score: Score) -> list[int]:
    """Of the other known metrics: 1 for each that is better, and -1 for each that is worse."""
    names = (best.metrics.keys() & score.metrics) - {metric}
    others = (name for name in names if not is_of_training(name))
    gains = (sign_of(name) * (score.metrics[name] - best.metrics[name]) for name in others)
    return [1 if gain > 0 else -1 for gain in gains if abs(gain) > _ROUNDING]


def _error(score: Score, metric: str) -> float:
    """The standard error of an accuracy that is a share of a known number of examples."""
    share = score.metrics[metric]
    is_share = kind_of(metric) == "accuracy" and 0 < share < 1 <= score.examples
    return math.sqrt(share * (1 - share) / score.examples) if is_share else 0

"""Scoring the model as virtual time passes."""

import logging
import math
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace

from trisafed.common.layout import Array
from trisafed.common.settings import Settings
from trisafed.server.rules.scores import Score, Scoreboard
from trisafed.simulator.hub import Hub
from trisafed.simulator.result import Point
from trisafed.simulator.scenario import Scenario
from trisafed.simulator.workers import Submit

log = logging.getLogger("trisafed")


class Curve:
    """A score is read when the next one starts, so that training need not wait for it."""

    def __init__(
        self, hub: Hub, scenario: Scenario, settings: Settings, submit: Submit, tests: int
    ) -> None:
        self._examples = min(tests, scenario.score_examples)
        self._hub, self._scenario, self._submit = hub, scenario, submit
        self._every = settings.evaluation.every
        self._board = Scoreboard(settings, "server")
        self._open: tuple[Point, list[Array], Future[Mapping[str, float]]] | None = None
        self._best: tuple[Point, list[Array]] | None = None
        self._ticks = 1
        self.points: list[Point] = []

    @property
    def next_time(self) -> float:
        return math.inf if self._every else self._ticks * self._scenario.score_every

    def is_due_after(self, round_number: int) -> bool:
        return self._every is not None and round_number % self._every == 0

    def score(self, point: Point) -> None:
        self._ticks += 1
        self._collect()
        if self.points and self.points[-1].round == point.round:
            self.points.append(replace(point, metrics=self.points[-1].metrics))
        else:
            weights = self._hub.model.copy_of_deployed()
            self._open = (
                point,
                weights,
                self._submit("score", weights, self._scenario.score_examples),
            )

    def finish(self, point: Point, deliver_best: bool) -> tuple[Point, list[Array]]:
        """The final model, and the point at which it was made, scored on all of the test data."""
        weights = self._hub.model.deployed
        if deliver_best and self._best:
            point, weights = self._best
        self._collect()
        return replace(point, metrics=dict(self._submit("score", weights, None).result())), weights

    def deciding_metric(self, final: Point) -> str:
        if (metric := self._board.metric(self._as_score(final))) not in final.metrics:
            log.warning("the final score has no usable '%s'", metric)
        return metric

    def _collect(self) -> None:
        if self._open is None:
            return
        (point, weights, metrics), self._open = self._open, None
        self.points.append(point := replace(point, metrics=dict(metrics.result())))
        if self._board.is_best(score := self._as_score(point)):
            self._best = point, weights
        self._board.record(score)
        self._hub.rules.has_declined = self._board.has_declined()
        if reason := self._board.reason_to_stop():
            self._hub.rules.halt(reason, deliver_best=True)

    def _as_score(self, point: Point) -> Score:
        return Score(point.round, point.seconds, "server", self._examples, point.metrics)

"""Scoring the model as virtual time passes."""

import math
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from trisafed.common.layout import Array
from trisafed.common.settings import Settings
from trisafed.server.rules.scoreboard import Scoreboard
from trisafed.server.rules.scores import Score, server_score
from trisafed.simulator.hub import Hub
from trisafed.simulator.lockers import Lockers
from trisafed.simulator.result import Point
from trisafed.simulator.scenario import Scenario
from trisafed.simulator.workers import Submit


class _Model(NamedTuple):
    weights: list[Array]
    local_layers: list[dict[str, Tensor]]


class Curve:
    """A score is read when the next one starts, so that training need not wait for it."""

    def __init__(
        self,
        hub: Hub,
        scenario: Scenario,
        settings: Settings,
        submit: Submit,
        tests: int,
        lockers: Lockers,
    ) -> None:
        self._examples = min(tests, scenario.score_examples)
        self._hub, self._scenario, self._submit = hub, scenario, submit
        self._lockers = lockers
        self._every = settings.evaluation.every
        self.board = Scoreboard(settings, "server")
        self._open: tuple[Point, _Model, Future[Mapping[str, float]]] | None = None
        self._best: tuple[Point, _Model] | None = None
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
            model = _Model(self._hub.model.copy_of_deployed(), self._lockers.some_local_layers())
            self._open = point, model, self._start(model, self._scenario.score_examples)

    def finish(self, point: Point, deliver_best: bool) -> tuple[Score, list[Array]]:
        """The final model's score on all of the test data, and that model."""
        model = _Model(self._hub.model.deployed, self._lockers.some_local_layers())
        if deliver_best and self._best:
            point, model = self._best
        self._collect()
        return self._as_score(point, self._start(model, None)), model.weights

    def _start(self, model: _Model, limit: int | None) -> Future[Mapping[str, float]]:
        return self._submit("score", model.weights, limit, model.local_layers)

    def _collect(self) -> None:
        if self._open is None:
            return
        (point, model, metrics), self._open = self._open, None
        score = self._as_score(point, metrics)
        self.points.append(point := replace(point, metrics=score.metrics))
        if self.board.is_best(score):
            self._best = point, model
        self.board.record(score)
        self.board.require_answer()
        self._hub.rules.has_declined = self.board.has_declined()
        if reason := self.board.reason_to_stop():
            self._hub.rules.halt(reason, deliver_best=True)

    def _as_score(self, point: Point, metrics: Future[Mapping[str, float]]) -> Score:
        return server_score(point.round, point.seconds, self._examples, metrics.result())

"""Scoring versions of the model, on the server or on clients, while training goes on."""

import logging
import math
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trisafed.common.layout import Array
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.settings import Settings
from trisafed.server.network.downloads import Edition, Publisher
from trisafed.server.network.peer import Peer
from trisafed.server.reporting.narration import describe_score
from trisafed.server.rules.scoreboard import Scoreboard
from trisafed.server.rules.scores import Score, Survey, server_score
from trisafed.server.storage.run import Run

if TYPE_CHECKING:
    from trisafed.server.evaluator import Evaluator

log = logging.getLogger("trisafed")

_REST = 4  # the server scores for at most a fifth of the time
_TASKS_BETWEEN_SURVEYS = 5  # whole ones for each client, since each pulls an exact model to score


@dataclass(frozen=True)
class _Pinned:
    """A version's deployed weights, kept while it is scored in case it turns out the best."""

    round: int
    seconds: float
    weights: Sequence[Array]
    edition: Edition


class Scoring:
    def __init__(
        self,
        run: Run,
        publisher: Publisher,
        settings: Settings,
        evaluator: "Evaluator | None",
        wake: Callable[[], None],
    ) -> None:
        self._run, self._publisher, self._settings = run, publisher, settings.evaluation
        self._evaluator, self._wake = evaluator, wake
        self.board = Scoreboard(settings, "server" if evaluator else "clients")
        self._restore_board()
        self._thread = ThreadPoolExecutor(1, "score")
        self._scoring: tuple[_Pinned, Future[tuple[Score, float]]] | None = None
        self._closed = False
        self._scored_round = 0
        self._rests_until = 0.0
        self._survey: tuple[_Pinned, Survey] | None = None
        self._surveyed = run.state.version, run.state.tasks_done
        self.final: _Pinned | None = None

    @property
    def is_idle(self) -> bool:
        return self._scoring is None and self._survey is None

    def edition(self, round_number: int) -> Edition | None:
        """The exact model of a round, if it is on offer. Any thread may ask."""
        survey = self._survey
        for pinned in (self.final, survey[0] if survey else None):
            if pinned and pinned.round == round_number:
                return pinned.edition
        return None

    def answer(
        self, name: str, round_number: int, examples: int, metrics: dict[str, float]
    ) -> None:
        if self._survey and self._survey[1].round == round_number:
            self._survey[1].answer(name, examples, metrics)

    def forget(self, name: str) -> None:
        if self._survey:
            self._survey[1].waiting.discard(name)

    def expect_final_score(self, peer: Peer) -> None:
        if self._survey:
            self._survey[1].waiting.add(peer.name)

    def roll_back(self) -> None:
        """Scores that are under way are of models that the run has just disowned."""
        self._scoring = self._survey = None
        self._restore_board()

    def finish(self, deliver_best: bool, now: float) -> None:
        best = self.board.best
        if deliver_best and best:
            self.final = self._pin(best.round, best.seconds, self._run.best_weights(best))
        else:
            self.final = self._pin_latest(copy=False)
        self._open_survey(self.final, set(), now)

    def advance(self, scorers: Collection[Peer], expecting: bool, now: float) -> None:
        """`expecting`: more clients may be about to return, and answer."""
        if self._scoring and self._scoring[1].done():
            (pinned, future), self._scoring = self._scoring, None
            try:
                score, took = future.result()
            except Exception as error:  # the user's model or data; training can go on
                log.warning("cannot score round %d: %s", pinned.round, error)
            else:
                self._rests_until = now + _REST * took
                self._record(score, pinned)
        if self._survey and self._survey[1].is_over(now) and not expecting:
            (pinned, survey), self._survey = self._survey, None
            if result := survey.result(self._run.state):
                self._record(result, pinned)
        if self._evaluator and not self._scoring and self._is_scoring_due(now):
            pinned = self.final or self._pin_latest(copy=True)
            future = self._thread.submit(self._score, self._evaluator, pinned)
            future.add_done_callback(lambda _: self._wake())
            self._scoring, self._scored_round = (pinned, future), pinned.round
        if not self._survey and not self.final and self._is_survey_due(len(scorers)):
            pinned = self._pin_latest(copy=True)
            self._open_survey(pinned, {peer.name for peer in scorers}, now)
            best = self.board.best
            request = pb.Evaluate(round=pinned.round, best_round=best.round if best else 0)
            for peer in scorers:
                peer.send(pb.ServerMessage(evaluate=request))

    def next_deadline(self, now: float) -> float:
        times = (self._rests_until, self._survey[1].deadline if self._survey else 0)
        return min((time for time in times if time > now), default=math.inf)

    def close(self) -> None:
        self._closed = True
        self._thread.shutdown(wait=False)

    def _restore_board(self) -> None:
        best = self._run.best_score()
        self.board.restore(best, self._run.scores_since(best, self.board.source) if best else ())

    def _is_scoring_due(self, now: float) -> bool:
        if self.final:
            return self._scored_round != self.final.round
        rounds = self._run.state.version - self._scored_round
        every = self._settings.every
        return rounds >= every if every else rounds > 0 and now >= self._rests_until

    def _is_survey_due(self, scorers: int) -> bool:
        state = self._run.state
        rounds, tasks = state.version - self._surveyed[0], state.tasks_done - self._surveyed[1]
        every = self._settings.every
        between: float = _TASKS_BETWEEN_SURVEYS * scorers
        if self._settings.deliver == "best":  # which may come after only a few passes
            between = min(between, max(2 * scorers, self._surveyed[1] / 2))
        due = rounds >= every if every else tasks >= between
        return bool(scorers and rounds and due)

    def _open_survey(self, pinned: _Pinned, names: set[str], now: float) -> None:
        deadline = now + self._settings.wait_seconds
        self._survey = pinned, Survey(pinned.round, pinned.seconds, deadline, names)
        self._surveyed = self._run.state.version, self._run.state.tasks_done

    def _pin_latest(self, copy: bool) -> _Pinned:
        state, model = self._run.state, self._run.model
        weights = model.copy_of_deployed() if copy else model.deployed
        return self._pin(state.version, state.opened - (state.began or 0), weights)

    def _pin(self, round_number: int, seconds: float, weights: Sequence[Array]) -> _Pinned:
        return _Pinned(round_number, seconds, weights, self._publisher.exact(round_number, weights))

    def _score(self, evaluator: "Evaluator", pinned: _Pinned) -> tuple[Score, float]:
        started = time.monotonic()
        layout = self._run.model.layout
        examples, metrics = evaluator.score(layout, pinned.weights, self._cancel_if_closed)
        score = server_score(pinned.round, pinned.seconds, examples, metrics)
        return score, time.monotonic() - started

    def _cancel_if_closed(self, *_: object) -> None:
        """Python waits for the scoring thread at exit, so it has to end at its next batch."""
        if self._closed:
            raise CancelledError

    def _record(self, score: Score, pinned: _Pinned) -> None:
        # Once clients have been handed the best model, it has to stay the best.
        settled = bool(self._run.state.ended and self._run.state.ended.deliver_best)
        is_best = self.board.is_best(score) and not settled
        self._run.store_score(score, pinned.weights if is_best else None)
        log.log(logging.WARNING if score.unusable else logging.INFO, describe_score(score))
        if settled:
            return
        asked = self.board.question
        self.board.record(score)
        if not self.final:
            self.board.require_answer()
        if self.board.question not in ("", asked):
            log.warning("this score cannot choose the best model: %s", self.board.question)

"""One stay in a federation, from joining to the final model."""

import logging
import queue
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from trisafed.client.batches import Cursor
from trisafed.client.binding import Binding
from trisafed.client.change_watch import ChangeWatch
from trisafed.client.connection import Closed, Connection
from trisafed.client.encoder import Encoder
from trisafed.client.link import Link
from trisafed.client.memory import Memory
from trisafed.client.replica import Replica
from trisafed.client.statistics import Census, Reporter
from trisafed.client.task import Task
from trisafed.common.errors import Refused, TrisaFedError
from trisafed.common.layout import Role
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.protocol import layout_from_proto
from trisafed.common.results import score_with
from trisafed.common.supervised import Evaluate
from trisafed.common.tensors import describe

log = logging.getLogger("trisafed")

_CENSUS_SECONDS = 0.5
_CENSUS_REST = 20  # counting labels takes at most a twentieth of the waiting time


class Visit:
    def __init__(
        self,
        connection: Connection,
        model: nn.Module,
        take_census: Callable[[], Census],
        evaluate: Evaluate | None,
        state: Path,
    ) -> None:
        self._connection, self._model, self._state = connection, model, state
        self._take_census, self._evaluate = take_census, evaluate
        self._reported: pb.Report | None = None
        self._census_rest = _CENSUS_SECONDS
        self._cursors: list[Cursor] = []
        self._watch = ChangeWatch()
        self.link = Link(
            connection, describe(model), evaluate is not None, partial(self._fetch, final=True)
        )

    def join(self) -> str:
        """Returns the name that the server knows this client by."""
        welcome = self._take(timeout=None).welcome
        self._reporter, self._is_private = Reporter(welcome.sre_form), welcome.private
        self._binding = Binding(self._model, layout_from_proto(welcome.groups))
        self._replica = Replica(self._binding)
        self._encoder = Encoder(self._binding, self._replica)
        for name, tensor in self._binding.named(Role.TRAINED).items():
            if not tensor.requires_grad:
                log.warning("'%s' is frozen here but not on the server, so it will travel", name)
                break
        self._memory = Memory(self._state, welcome.run, welcome.name)
        self._binding.restore_local_layers(self._memory.local_layers())
        return welcome.name

    def tasks(self) -> Iterator[Task]:
        self._refresh_report()
        try:
            while not (message := self._wait()).HasField("finish"):
                if self.link.finished.is_set():
                    continue
                if message.HasField("task"):
                    yield from self._run(message.task)
                else:
                    with suppress(Refused):  # the server has stopped waiting for this score
                        self._fetch(message.evaluate.round)
                        self._memory.keep_scored(message.evaluate, self._binding.local_layers())
                        self._score(message.evaluate.round)
        except Closed:
            raise self.link.failure or TrisaFedError("the connection was closed") from None
        # An earlier model fits the local layers of its own time.
        self._binding.restore_local_layers(self._memory.local_layers(message.finish.round))
        self._score(message.finish.round)
        self._tell(message.finish.notice)
        log.info("the run is over: %s", message.finish.reason)

    def _tell(self, notice: str) -> None:
        if notice:
            log.warning("from the server: %s", notice)

    def _take(self, timeout: float | None) -> pb.ServerMessage:
        message = self.link.inbox.get(timeout=timeout)
        if isinstance(message, Exception):
            raise message
        return message

    def _wait(self) -> pb.ServerMessage:
        while True:
            try:
                return self._take(self._census_rest)
            except queue.Empty:
                self._refresh_report()

    def _report(self, trained_on: Census | None) -> pb.Report:
        if self._is_private:
            return pb.Report()
        started = time.monotonic()
        census = self._take_census()
        self._census_rest = max(_CENSUS_SECONDS, _CENSUS_REST * (time.monotonic() - started))
        return self._reporter.report(census, trained_on)

    def _refresh_report(self) -> None:
        if (report := self._report(self._memory.trained_on)) != self._reported:
            self._reported = report
            self.link.send(pb.ClientMessage(report=report))
            if report.HasField("examples") and not report.examples:
                log.warning("this client has no examples, and waits until it has some")

    def _fetch(self, exact_round: int | None, final: bool = False) -> None:
        self._connection.persist(
            partial(self._replica.fetch, self._connection.pull, exact_round, final)
        )

    def _run(self, message: pb.Task) -> Iterator[Task]:
        self._tell(message.notice)
        self._fetch(None)
        self._replica.load()
        if self.link.finished.is_set():
            return
        census = self._take_census()
        submit = partial(self._push, message, census, self._binding.local_layers())
        skip = partial(self.link.send, pb.ClientMessage(skip=pb.Skip(task=message.id)))
        if self._is_private and census.examples == 0:  # the server has not been told
            skip()
            return
        task = Task(
            message, self._replica, census, submit, skip, self._cursors, self._binding.trained
        )
        try:
            yield task
        except GeneratorExit:
            if not task.answered:
                task.skip()
            raise
        if not task.answered:
            task.skip()
            raise TrisaFedError(
                "the loop went on to the next task without task.submit(examples=...) or task.skip()"
            )

    def _push(
        self,
        task: pb.Task,
        census: Census,
        local_before: dict[str, Tensor],
        examples: int,
        metrics: dict[str, float],
        work: pb.Work,
        share: float,
    ) -> bool:
        trained_on = census if census.examples else Census(examples)
        told = (Census(), 1, {}) if self._is_private else (census, examples, metrics)
        header = self._encoder.begin(task, *told)
        try:
            self._watch.note(self._encoder.has_trained(local_before), share)
        except TrisaFedError:
            self.link.send(pb.ClientMessage(skip=pb.Skip(task=task.id)))
            raise
        header.report.CopyFrom(self._report(trained_on))
        if not self._is_private:
            header.work.CopyFrom(work)

        def attempt() -> bytes:
            if self.link.finished.is_set():
                raise Refused("the run is over")
            push = self._connection.push_in_turn if task.await_turn else self._connection.push
            return push(self._encoder.chunks(header, header_alone=task.await_turn))

        try:
            receipt = pb.Receipt.FromString(self._connection.persist(attempt))
        except Closed:
            raise self.link.failure or TrisaFedError("the loop over tasks has ended") from None
        except Refused as refusal:
            self._encoder.residuals.clear()  # what it left out is no better than what it sent
            if not self.link.finished.is_set():  # what spoilt the update may have spoilt these
                self._binding.restore_local_layers(local_before)
            level = logging.INFO if self.link.finished.is_set() else logging.WARNING
            log.log(level, "the update was not counted: %s", refusal)
            self.link.send(pb.ClientMessage(skip=pb.Skip(task=task.id)))
            return False
        log.info("the update of %d examples counts in round %d", examples, receipt.round)
        self._reported = header.report
        self.link.note_receipt(header)
        self._memory.remember(trained_on, self._binding.local_layers())
        return True

    def _score(self, round_number: int) -> None:
        """Load the exact model that was fetched, and score it if this client does so."""
        self._replica.load()
        if self._evaluate is None or self._is_private:
            return
        examples, metrics = score_with(self._evaluate, self._model)
        score = pb.Score(round=round_number, examples=examples, metrics=metrics)
        self.link.send(pb.ClientMessage(score=score))

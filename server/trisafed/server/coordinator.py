"""Drives the rules: stores what they decide, steps the model, and tells the clients."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from trisafed.common.errors import Refused, TrisaFedError
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.settings import Settings
from trisafed.server.heap import release_freed_pages
from trisafed.server.network.downloads import Edition, Publisher
from trisafed.server.network.messages import task_to_proto
from trisafed.server.network.peer import Peer
from trisafed.server.network.turns import TURNS
from trisafed.server.reporting.activity import Activity
from trisafed.server.reporting.narration import describe_round
from trisafed.server.rules.claims import Report
from trisafed.server.rules.facts import (
    Ended,
    Fact,
    Paused,
    Restarted,
    RoundClosed,
    Task,
    TaskDropped,
    Update,
)
from trisafed.server.rules.privacy import federation_for
from trisafed.server.scoring import Scoring
from trisafed.server.steering import Verb
from trisafed.server.storage.run import Run

if TYPE_CHECKING:
    from trisafed.server.evaluator import Evaluator

log = logging.getLogger("trisafed")

_HUGE_BYTES = 2**28
_LARGE_BYTES = 2**24


class Coordinator:
    """Other threads may use `edition`, `open_task`, `takes_turns`, the byte counts, and what
    `activity` allows them."""

    def __init__(
        self, run: Run, settings: Settings, evaluator: "Evaluator | None", wake: Callable[[], None]
    ) -> None:
        self.run, self._settings = run, settings
        run.keep_versions = settings.server.keep_versions
        self.rules = federation_for(settings, run.state, run.model.layout, run.model.norm())
        self._publisher = Publisher(run.model, settings.wire.download, run.state.version)
        self.scoring = Scoring(run, self._publisher, settings, evaluator, wake)
        self.bytes_up, self.bytes_down = run.state.bytes_up, run.state.bytes_down
        self._peers: dict[str, Peer] = {}
        self._scorers: set[Peer] = set()
        self._epoch = time.monotonic() - run.state.clock  # it stands while the server is down
        self.activity = Activity(self.rules, self._peers, self.now)
        self._bytes = sum(array.nbytes for array in run.model.weights)
        self._leave_by = float("inf")
        if run.state.began is not None or run.state.ended or run.state.private_round_is_open:
            self._commit([Restarted(self.now())])

    def now(self) -> float:
        return time.monotonic() - self._epoch

    @property
    def takes_turns(self) -> bool:
        return self._bytes > _LARGE_BYTES and len(self._peers) > TURNS

    def edition(self, exact_round: int | None) -> Edition:
        if exact_round is None:
            return self._publisher.latest
        if edition := self.scoring.edition(exact_round):
            return edition
        raise Refused(f"the exact model of round {exact_round} is not on offer")

    def report(self, peer: Peer, report: Report) -> None:
        if self._peers.get(peer.name) is peer:
            self.rules.report(peer.name, report)
            self.activity.refresh(peer.name)
            return
        self._peers[peer.name] = peer
        if self._scores(peer):
            self._scorers.add(peer)
        self.rules.arrive(peer.name, peer.session, report, self.now())
        self.activity.arrive(peer.name)
        log.info("%s joined", peer.name)
        task = self.run.state.tasks.get(peer.name)
        if self.scoring.final:
            self._send_finish(peer)
        elif task and task.session == peer.session:
            self._send_task(task)

    def disconnect(self, peer: Peer) -> None:
        self._scorers.discard(peer)
        if self._peers.get(peer.name) is peer:
            del self._peers[peer.name]
            self.rules.leave(peer.name)
            self.scoring.forget(peer.name)
            was_silent = self.activity.leave(peer.name)
            log.info("%s left%s", peer.name, ": it had stopped answering" * was_silent)

    def skip(self, name: str, task: int) -> None:
        if self.rules.holds(name, task):
            self._commit([TaskDropped(name, "skipped", self.now())])

    def refuse(self, name: str, task: int, reason: str) -> None:
        if self.run.state.ended:
            return
        log.warning("refused an update from %s: %s", name, reason)
        self.activity.note_error(name, reason)
        if self.rules.holds(name, task):
            self._commit([TaskDropped(name, "refused", self.now())])

    def open_task(self, update: Update) -> Task | None:
        """A glance that spares an ordinary update a wait for `expect`. `accept` checks it all."""
        task = self.run.state.tasks.get(update.client)
        return task if task and task.id == update.task else None

    def expect(self, update: Update) -> Task | int:
        """The task that an update answers, or its round if it has been accepted before."""
        return self.rules.receipt(update.client, update.task) or self.rules.check(update)

    def accept(self, update: Update, report: Report) -> int:
        """Count an update, and take its file over. Returns its round."""
        try:
            if not isinstance(expected := self.expect(update), Task):
                return expected
            self._commit([replace(self.rules.as_stored(update), at=self.now())])
        finally:
            self.run.remove_unless_counted(update)
        self.rules.report(update.client, report)
        return self.run.state.version + 1

    def steer(self, verb: Verb, round_number: int | None) -> str:
        """Carry out the operator's order, and say what became of it."""
        state = self.run.state
        if state.ended:
            raise TrisaFedError(f"the run is over: {state.ended.reason}")
        if verb == "resume" and state.paused_at is None:
            return "The run is not paused."
        if verb == "rollback":
            return self._roll_back(round_number)
        if verb == "stop":
            self.rules.halt("stopped by its operator", deliver_best=False)
            self.advance()
        elif verb == "resume" or state.paused_at is None:
            self._commit([Paused(verb == "pause", self.now())])
        done = {"pause": "paused", "resume": "resumed", "stop": "stopped"}[verb]
        log.info("%s after round %d", done, state.version)
        return f"The run is {done} after round {state.version}."

    def _roll_back(self, round_number: int | None) -> str:
        state, kept = self.run.state, self.run.kept_rounds()
        listing = f"at round {state.version}. Kept rounds: {', '.join(map(str, kept)) or 'none'}."
        if round_number is None:
            return f"The run is {listing}"
        if round_number not in kept:
            raise TrisaFedError(f"cannot go back to round {round_number}: the run is {listing}")
        self.run.prepare_roll_back(round_number)
        dropped = f"{len(state.buffer)} update(s) and {len(state.tasks)} open task(s)"
        best = self.scoring.board.best
        self._commit(self.rules.roll_back(round_number, self.now()))  # `advance` takes a snapshot
        self.scoring.roll_back()
        note = ""
        if best and not self.scoring.board.best:
            note = f" Round {best.round} no longer counts as the best."
        return (
            f"Round {state.version} is the model of round {round_number} again. Dropped {dropped}."
            f" To undo it, roll back to round {state.version - 1}.{note}"
        )

    def advance(self) -> float:
        """Do all that is due. Returns the seconds until more may be."""
        while True:
            now = self.now()
            self.rules.has_declined = self.scoring.board.has_declined()
            if reason := self.scoring.board.reason_to_stop():
                self.rules.halt(reason, deliver_best=True)
            if facts := self.rules.decide(now):
                self._commit(facts)
                continue
            self.scoring.advance(self._scorers, self.rules.is_expecting(now), now)
            if self.run.state.ended or not self.scoring.board.reason_to_stop():
                break
        if self.run.needs_snapshot():
            self.run.snapshot()
        return min(self.rules.next_deadline(now), self.scoring.next_deadline(now)) - self.now()

    def is_done(self) -> bool:
        """Whether the run is over and scored, and its clients have had the final model."""
        now = self.now()
        if not self.run.state.ended or not self.scoring.is_idle or self.rules.is_expecting(now):
            return False
        return not self._peers or now >= self._leave_by

    def _commit(self, facts: Sequence[Fact]) -> None:
        traffic = {"bytes_up": self.bytes_up, "bytes_down": self.bytes_down}
        facts = [replace(f, **traffic) if isinstance(f, RoundClosed) else f for f in facts]  # type: ignore[arg-type]
        self.run.store(facts)
        for fact in facts:
            try:
                self._carry_out(fact)
            except OSError as error:
                # The fact is stored and half applied. Only a restart, which replays it, is safe.
                raise RuntimeError(f"cannot read the state folder back: {error}") from error

    def _carry_out(self, fact: Fact) -> None:
        if isinstance(fact, RoundClosed) and self._bytes > _HUGE_BYTES:
            release_freed_pages()  # those of the version before last, which the step cannot use
        changed = self.run.absorb(fact)
        if isinstance(fact, RoundClosed):
            self._name_the_limited(fact)
        self.rules.apply(fact)
        self.activity.follow(fact)
        match fact:
            case Task():
                self._send_task(fact)
            case RoundClosed():
                self._publisher.publish(fact.round, changed)
                log.info(describe_round(fact, self._settings.privacy.epsilon))
            case Ended():
                log.info("the run is over: %s", fact.reason)
                for caveat in fact.caveats:
                    log.warning(caveat)
                self.scoring.finish(fact.deliver_best, fact.at)
                self._leave_by = fact.at + self._settings.evaluation.wait_seconds
                for peer in self._peers.values():
                    self._send_finish(peer)

    def _name_the_limited(self, closed: RoundClosed) -> None:
        for share in closed.shares:
            if share.limited:
                self.activity.note_error(share.client, f"round {closed.round}: {share.limited}")
                if not self.run.state.members[share.client].limited:
                    log.warning("an update from %s was %s", share.client, share.limited)

    def _scores(self, peer: Peer) -> bool:
        return peer.evaluates and not self._settings.privacy.epsilon  # a score has no noise on it

    def _send_task(self, task: Task) -> None:
        message = task_to_proto(task, self.run.model.layout, self._settings)
        message.await_turn = self.takes_turns
        self._peers[task.client].send(pb.ServerMessage(task=message))

    def _send_finish(self, peer: Peer) -> None:
        final, ended = self.scoring.final, self.run.state.ended
        assert final and ended
        if self._scores(peer):
            self.scoring.expect_final_score(peer)
        member, notice = self.run.state.members.get(peer.name), self.rules.notice(peer.name)
        if not (member and member.updates):
            notice = "the run ended before any update of this client had counted"
        finish = pb.Finish(round=final.round, reason=ended.reason, notice=notice)
        peer.send(pb.ServerMessage(finish=finish))

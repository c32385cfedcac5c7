"""Pause, resume, stop and roll-back, on a live server."""

import os
import sqlite3
import threading
from contextlib import closing

import numpy as np
import pytest

from tests.harness import wait_for
from tests.models import three
from tests.raw_client import RawClient
from tests.watching import view
from trisafed.common.errors import TrisaFedError
from trisafed.common.proto import federation_pb2 as pb
from trisafed.server.observing.record import read
from trisafed.server.steering import give_order
from trisafed.server.storage.versions import thinned


def command(lab, server, *words):
    process = lab.run(*words, "--state", server.state)
    process.result()
    return process.out.strip()


def verdict(server):
    return view(server.wait_for_log(r"dashboard: (\S+)")[1])["verdict"]


def moved(server):
    """How far the exported model is from where it began."""
    return server.exported()["w"][0].item() - 1


def clock(server):
    with read(server.state) as record:
        return record.now


def train(client, rounds):
    """Adds 1 in each round. Returns the task that follows."""
    for _ in range(rounds):
        client.push(client.chunks(client.task()))
    return client.task()


def test_a_pause_keeps_updates_survives_a_kill_and_takes_no_time(lab):
    server = lab.server(three, "--preset", "fedavg")
    client = RawClient(server.address, "pause", three())
    task = client.task()
    wait_for(lambda: server.status()["awaiting"] == "updates from pause")
    assert verdict(server)["title"] != "Paused"
    assert command(lab, server, "pause") == "The run is paused after round 0."
    wait_for(lambda: verdict(server)["title"] == "Paused")
    assert "paused, until `trisafed resume`" in command(lab, server, "status")
    # A limit that the pause alone goes past.
    limit = clock(server) + 2
    wait_for(lambda: clock(server) > limit + 1)
    assert client.push(client.chunks(task)) == 1

    server = server.restart("--set", f"stop.seconds={limit}")
    client = RawClient(server.address, "pause", three())
    assert give_order(server.state, "pause") == "The run is paused after round 0."
    assert (server.status()["round"], server.status()["ended"]) == (0, None)
    assert command(lab, server, "resume") == "The run is resumed after round 0."
    assert client.task().round == 2
    assert moved(server) == 1
    assert server.rounds()[0]["seconds"] < limit < server.rounds()[0]["at"]


def test_stop_counts_what_has_a_receipt_and_hands_the_model_out(lab):
    server = lab.server(three, "--preset", "fedavg", "--min-clients", 2)
    assert server.address
    assert give_order(server.state, "stop") == "The run is stopped after round 0."
    server.result()
    assert "no server is running" in lab.run("pause", "--state", server.state).error()

    (server.state / "orders/stop--unheard.order").touch()
    server = server.restart()
    a, b = (RawClient(server.address, name, three()) for name in "ab")
    first, second = a.task(), b.task()
    assert give_order(server.state, "resume") == "The run is not paused."
    give_order(server.state, "pause")
    assert a.push(a.chunks(first, 5)) == 1
    assert command(lab, server, "stop") == "The run is stopped after round 1."
    assert b.receive().finish.reason == "stopped by its operator"
    assert b.refusal(b.chunks(second)) == "the run is over"
    with pytest.raises(TrisaFedError, match="the run is over: stopped by its operator"):
        give_order(server.state, "rollback", 0)
    a.close(), b.close()
    server.result()
    assert moved(server) == 5


def test_a_roll_back_restores_weights_momentum_and_average_and_can_be_undone(lab):
    # round     1   2         3
    # momentum  1   1.5       1.75
    # weights   1   2.5       4.25
    # average   1   2.363636  3.935606   It lags by (round − 1)/(round + 9) of the gap.
    settings = {"optimizer.momentum": 0.5, "averaging.decay": 0.5}
    server = lab.server(three, "--preset", "fedavg", settings=settings)
    client = RawClient(server.address, "a", three())
    in_flight = train(client, 3)
    files = set(server.state.glob("models/*"))
    assert command(lab, server, "rollback") == "The run is at round 3. Kept rounds: 0, 1, 2."
    assert "cannot go back to round 7" in lab.run("rollback", 7, "--state", server.state).error()
    assert set(server.state.glob("models/*")) == files

    assert command(lab, server, "rollback", 2) == (
        "Round 4 is the model of round 2 again. Dropped 0 update(s) and 1 open task(s)."
        " To undo it, roll back to round 3."
    )
    assert "dropped when the run was rolled back" in client.refusal(client.chunks(in_flight))
    header, (piece,) = client.pull()
    assert (header.version, np.frombuffer(piece, "<f4")[0]) == (4, 1 + 2.5)
    assert moved(server) == pytest.approx(2.363636)
    assert "Round 4 went back to round 2." in command(lab, server, "status")
    assert "Round 4 went back to round 2." in verdict(server)["reasons"]

    server = server.restart()
    client = RawClient(server.address, "a", three())
    assert train(client, 1).round == 6
    assert moved(server) == pytest.approx(4.25 - (4.25 - 2.363636) * 4 / 14)
    give_order(server.state, "rollback", 3)
    server.kill()
    assert moved(server) == pytest.approx(3.935606)


def test_a_roll_back_that_only_the_journal_holds_drops_the_open_round_once(lab):
    server = lab.server(three, "--preset", "fedavg", settings={"server.keep_versions": 2})
    a = RawClient(server.address, "a", three())
    task = train(a, 2)
    b = RawClient(server.address, "b", three())
    chunks, hold = b.chunks(b.task(), 100), threading.Event()
    upload = b.start_push(chunk for chunk in chunks if chunk is chunks[0] or hold.wait())
    assert a.push(a.chunks(task, 100)) == 3
    # As if the server were killed between storing the roll-back and the snapshot that follows.
    with closing(sqlite3.connect(server.state / "run.db", isolation_level=None)) as sql:
        sql.execute(
            "CREATE TRIGGER fault BEFORE DELETE ON journal WHEN old.fact LIKE '%rollback%'"
            " BEGIN SELECT abs(-9223372036854775808); END"
        )
        assert "Dropped 1 update(s) and 1 open task(s)" in give_order(server.state, "rollback", 1)
        server.wait_for_log("will keep trying")
        hold.set()
        assert "rolled back" in upload.exception().details()
        server.kill()
        sql.execute("DROP TRIGGER fault")
    assert moved(server) == 1

    server = server.restart()
    b = RawClient(server.address, "b", three())
    b.task(), b.close()
    assert train(RawClient(server.address, "a", three()), 1).round == 5
    assert moved(server) == 2
    assert [closed["restores"] for closed in server.rounds()] == [None, None, 1, None]
    assert give_order(server.state, "rollback") == "The run is at round 4. Kept rounds: 0, 2, 3."
    server.wait_for_client("a", discarded=1)


class Scored:
    """A run whose every round adds 1 to the model, and gets the accuracy that the test says."""

    def __init__(self, server):
        self.server = server
        self._client = RawClient(server.address, "a", three(), evaluates=True)
        self._inbox = []

    def take(self, kind):
        while not any(message.HasField(kind) for message in self._inbox):
            self._inbox.append(self._client.receive())
        message = next(message for message in self._inbox if message.HasField(kind))
        self._inbox.remove(message)
        return getattr(message, kind)

    def train(self):
        self._client.push(self._client.chunks(self.take("task")))

    def send_score(self, accuracy):
        number = self.take("evaluate").round
        self._client.send(score=pb.Score(round=number, examples=1, metrics={"accuracy": accuracy}))
        return number

    def score(self, accuracy):
        self.server.wait_for_log(f"score of round {self.send_score(accuracy)} ")

    def roll_back(self, number):
        self.take("task")  # which is dropped
        return give_order(self.server.state, "rollback", number)


def scored_run(lab, *accuracies):
    settings = {"evaluation.every": 1, "stop.plateau": 2}
    run = Scored(lab.server(three, "--preset", "fedavg", settings=settings))
    for accuracy in accuracies:
        run.train()
        run.score(accuracy)
    return run


@pytest.mark.parametrize("crashes", [False, True])
def test_a_model_that_was_rolled_back_is_never_handed_out_as_the_best(lab, crashes):
    run = scored_run(lab, 0.5, 0.9)
    run.train()
    assert "Round 2 no longer counts as the best" in run.roll_back(1)
    assert run.send_score(0.99) == 3  # it was asked for before the roll-back
    with pytest.raises(TrisaFedError, match="holds no best model"):
        run.server.exported("best")
    if crashes:
        run = Scored(run.server.restart())
        run.train()
    for accuracy in (0.6, 0.4):
        run.score(accuracy)
        run.train()
    run.score(0.4)
    assert run.take("finish").round == 4 + crashes
    assert run.server.exported()["w"].tolist() == [2 + crashes, 3 + crashes, 4 + crashes]


@pytest.mark.parametrize("crashes", [False, True])
def test_a_roll_back_keeps_an_earlier_best_and_renews_the_patience(lab, crashes):
    run = scored_run(lab, 0.9, 0.1)
    assert "best" not in run.roll_back(1)
    if crashes:
        run = Scored(run.server.restart())
        run.train()
    run.score(0.8)
    run.train()
    assert give_order(run.server.state, "resume") == "The run is not paused."  # nor over
    run.score(0.8)
    assert run.take("finish").round == 1


def test_kept_versions_thin_out_with_age():
    kept = []
    for number in (0, 1, 2, 4, 8, 16, *range(32, 1025, 32)):
        kept = thinned([*kept, number], 6)
    assert (len(kept), kept[0], kept[-1]) == (6, 0, 1024)
    assert list(np.diff(kept)) == sorted(np.diff(kept), reverse=True)


@pytest.mark.skipif(os.getuid(), reason="becoming another user needs root")
def test_only_the_owner_steers_even_if_the_folder_is_open_to_all(lab):
    (lab.folder / "state").mkdir()
    for folder in (lab.folder, lab.folder / "state"):
        folder.chmod(0o777)
    server = lab.server(three)
    assert server.address

    def as_nobody():
        os.setresuid(65534, 65534, 0)
        try:
            with pytest.raises(PermissionError):
                open("state/orders/stop--mine.order", "w")  # noqa: PTH123, SIM115
            with pytest.raises(TrisaFedError, match="only the owner of state can steer its run"):
                give_order("state", "stop")
        finally:
            os.setresuid(0, 0, 0)

    lab.spawn(as_nobody).result()
    assert give_order(server.state, "resume") == "The run is not paused."

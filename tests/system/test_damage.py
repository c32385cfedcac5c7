"""A damaged state folder is refused by name, loses no file, and can go on from what is sound."""

import os
import shutil
import signal
import sqlite3
from contextlib import closing
from random import Random

import numpy as np
import pytest

from benchmarks.damage.moments import make_moments
from benchmarks.damage.trials import EXACT, REFUSED, Trials
from tests.fixtures.make_run import matrix
from tests.harness import ROOT, Lab
from tests.models import adding, layered, three
from tests.raw_client import RawClient
from tests.storing import FEDAVG, contents, flip, goes_on, refusal, train
from trisafed.server.export import export
from trisafed.server.network.access import Access
from trisafed.server.observing.status import read_status
from trisafed.server.steering import give_order
from trisafed.server.storage.database import Database
from trisafed.server.upkeep.commands import recover, verify


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """Rounds 0, 1 and 2 are kept, round 4 is the snapshot, and 5 to 7 are in the journal."""
    with closing(Lab(tmp_path_factory.mktemp("killed"))) as lab:
        server = lab.server(three, *FEDAVG)
        train(server, 7)
        server.kill()
    return server.state


@pytest.fixture
def state(lab, killed):
    return shutil.copytree(killed, lab.folder / "state")


def upload(state, round_number):
    return next(state.glob(f"uploads/{round_number}-*"))


def snapshot(state, round_number):
    return next(state.glob(f"models/snapshot-{round_number}-*"))


def assert_refused(lab, state, *words):
    before = contents(state)
    messages = [
        lab.server(three, *FEDAVG).error(),
        refusal(export, state, lab.folder / "out.safetensors"),
        refusal(verify, state),
    ]
    assert [(word, message) for message in messages for word in words if word not in message] == []
    assert contents(state) == before
    return messages


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda state: os.truncate(state / "run.db", 0), "run.db is empty"),
        (lambda state: (state / "run.db-wal").unlink(), "run.db-wal is missing"),
        (lambda state: flip(state / "run.db-wal", 100), "run.db-wal is missing or damaged"),
        (lambda state: flip(state / "run.db-wal", 150_000), "run.db-wal is missing, cut short or"),
        (lambda state: flip(state / "models/constant.safetensors"), "constant.safetensors is dam"),
    ],
    ids=["emptied", "no log", "flip in the first frame", "flip early in the log", "constants"],
)
def test_a_damaged_index_is_never_taken_for_an_earlier_run(lab, state, damage, words):
    damage(state)
    assert_refused(lab, state, words)


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (flip, "is damaged: it fails its checksum"),
        (lambda path: os.truncate(path, 5), "is cut short"),
        (lambda path: path.unlink(), "is missing"),
    ],
    ids=["flipped", "cut", "missing"],
)
def test_a_run_goes_on_from_the_round_before_a_lost_upload(lab, state, damage, fault):
    damage(path := upload(state, 6))
    of_server, _, report = assert_refused(lab, state, f"{path} {fault}")
    assert "It held the update of 'a' in round 6. `trisafed verify`" in of_server
    assert "rounds 6 to 7: the model goes back to that of round 5" in report
    assert f"`trisafed recover {state}`" in report
    before = set(contents(state).values())
    lab.run("recover", state).result()
    assert before <= set(contents(state).values())
    assert read_status(state)["round"] == 8
    assert goes_on(lab) == (6, 7, 9)


def test_a_damaged_snapshot_gives_way_to_a_kept_version_that_was_not_undone(lab, state):
    server = lab.server(three, *FEDAVG)
    assert server.address
    flip(snapshot(state, 2))
    assert f"{snapshot(state, 2)} is damaged" in refusal(give_order, state, "rollback", 2)
    give_order(state, "rollback", 1)
    server.signal(signal.SIGTERM)
    server.result()
    flip(snapshot(state, 8))
    *_, report = assert_refused(lab, state, f"{snapshot(state, 8)} is damaged")
    assert "the kept version(s) of round 2" in report
    assert "goes back to that of round 1" in recover(state)  # and not 7, which is kept too
    assert goes_on(lab) == (2, 3, 10)


def test_a_run_goes_on_without_a_damaged_row_of_its_history_or_journal(lab, state):
    def edit(statement):
        with closing(sqlite3.connect(state / "run.db", isolation_level=None)) as sql:
            sql.execute(statement)

    edit("UPDATE rounds SET record = record || ' ' WHERE round = 3")
    with closing(Database(state, read_only=True)) as database:
        assert "a row of 'rounds' fails its checksum" in refusal(database.rounds)
    assert "run.db is damaged" in lab.server(three, *FEDAVG).error().replace("or run.db-wal ", "")
    assert "lost the damaged rows of the history (rounds)." in recover(state)
    with closing(Database(state, read_only=True)) as database:
        assert [closed["round"] for closed in database.rounds()] == [1, 2, 4, 5, 6, 7]

    assert goes_on(lab) == (8, 9, 8)
    lab.processes[-1].kill()
    edit("DELETE FROM journal WHERE sequence = (SELECT max(sequence) - 1 FROM journal)")
    assert_refused(lab, state, "'journal' has lost rows")
    assert "any update after round 7" in recover(state)
    assert goes_on(lab) == (8, 9, 8)
    lab.processes[-1].kill()

    edit("UPDATE meta SET value = replace(value, 'fedavg', 'fedadam') WHERE key = 'settings'")
    assert_refused(lab, state, "a row of 'meta' fails its checksum")
    assert "It cannot go on from what is left" in refusal(recover, state)


@pytest.mark.parametrize("closes_by", ["count", "stop"])
def test_an_upload_that_rots_under_a_live_server_is_never_folded(lab, closes_by):
    server = lab.server(layered, *FEDAVG, "--min-clients", 2)
    a, b = (RawClient(server.address, name, layered()) for name in "ab")
    tasks = a.task(), b.task()
    a.push(a.chunks(tasks[0]))
    (path,) = server.state.glob("uploads/*")
    flip(path)  # in the last piece, so that the others have been folded by then
    if closes_by == "count":
        b.start_push(iter(b.chunks(tasks[1]))).exception()
    else:
        refusal(give_order, server.state, "stop")
    assert f"{path} is damaged" in server.error()
    assert [file.name[:10] for file in server.state.glob("models/snapshot-*")] == ["snapshot-0"]
    assert "goes back to that of round 0" in recover(server.state)
    assert not any(weights.any() for weights in server.exported().values())


def test_the_open_round_loses_only_its_damaged_update(lab):
    server = lab.server(three, *FEDAVG, "--min-clients", 3)
    clients = [RawClient(server.address, name, three()) for name in "abc"]
    tasks = [client.task() for client in clients]
    for client, task, value in zip(clients, tasks, (100, 2), strict=False):
        client.push(client.chunks(task, value))
    server.kill()
    flip(path := upload(server.state, tasks[0].id))
    assert f"{path} is damaged" in lab.server(three, *FEDAVG).error()
    assert "It has lost 1 update(s) in the open round 1, from a." in recover(server.state)
    server = lab.server(three, *FEDAVG)
    assert server.address
    give_order(server.state, "stop")
    assert [share["client"] for share in server.rounds()[0]["shares"]] == ["b"]


@pytest.mark.parametrize("name", ["authority.pem", "access.db"])
def test_what_invites_rest_on_is_never_made_anew_in_silence(lab, name):
    server = lab.server(three, insecure=False)
    server.invite("clinic")
    server.kill()
    path, sound = server.state / name, (server.state / name).read_bytes()
    other = sound.rindex(b"clinic") if name == "access.db" else len(sound) - 40
    for damage in (lambda: flip(path, other), lambda: os.truncate(path, 0), path.unlink):
        damage()
        before = contents(server.state)
        message = lab.server(three, insecure=False).error()
        assert f"{path} is " in message and "Every invite depends on it" in message
        assert contents(server.state) == before
    assert "It has lost every invite" in recover(server.state)
    assert lab.server(three, insecure=False).address
    with closing(Access(server.state)) as access:
        assert access.names() == []


def test_deleting_the_lock_or_the_mark_lets_no_second_server_in(lab):
    server = lab.server(three, *FEDAVG)
    client, task = train(server, 1)
    for path in (server.state / "server.lock", *server.state.glob("mark-*")):
        path.unlink()
    assert "another server is using the state folder" in lab.server(three, *FEDAVG).error()
    assert "another server is using" in refusal(recover, server.state)
    assert client.push(client.chunks(task)) == 2
    assert give_order(server.state, "pause") == "The run is paused after round 2."
    assert "is sound" in verify(server.state)
    assert server.status()["running"]


def test_an_earlier_format_gains_checksums_and_deletes_no_upload(lab):
    state = shutil.copytree(ROOT / "tests/fixtures/format-2", lab.folder / "state")
    assert "has no checksums" in verify(state)
    (later := state / "models/snapshot-9-0.safetensors").touch()
    assert "run.db is older than the files beside it" in lab.server(matrix).error()
    later.unlink()
    (state / "uploads/77-unknown").write_bytes(np.ones(4, "<f4").tobytes())
    server = lab.server(matrix)
    server.wait_for_log("knows nothing of 1 upload.*\n(.*\n)*.*listening")
    server.kill()
    assert len(list(state.glob("set-aside/*/77-unknown"))) == 1
    assert verify(state) == f"{state} is sound: it holds the run at round 4."
    files = [*state.glob("models/*"), *state.glob("uploads/*")]
    for path in files:
        flip(path)
    assert refusal(verify, state).count("fails its checksum") == len(files) == 7


def test_a_short_damage_run(lab):
    """The short form of `python -m benchmarks.damage`."""
    moments = make_moments(lab, rounds=10, count=4, random=Random(1))
    work = lab.folder / "damaged"
    trials = lab.spawn(lambda: Trials(moments, work).run(32, Random(1)))
    counts, failures = trials.result(timeout=200)
    assert failures == []
    assert {outcome for use, _, outcome in counts if use == "resume"} >= {EXACT, REFUSED}


def test_folders_that_other_programs_leave_stop_nothing(lab, state):
    for name in ("uploads/@eaDir", "models/.AppleDouble", "spares/@eaDir", "orders/@eaDir"):
        (state / name).mkdir()
    assert goes_on(lab) == (8, 9, 8)


@pytest.mark.parametrize("lost", ["best", "snapshot"])
def test_a_run_that_ended_with_its_best_model_has_a_result_after_recovery(lab, lost):
    server = lab.server(three, *FEDAVG, settings={"evaluation.every": 1, "stop.plateau": 6})
    final = server.client("a", three, adding(1), evaluate=lambda m: (1, {"loss": m.w[0]})).result()
    assert server.wait() == 0
    last, rounds = server.exported("last"), server.status()["round"]
    flip(
        next(
            server.state.glob("models/best-*" if lost == "best" else f"models/snapshot-{rounds}-*")
        )
    )
    recover(server.state)
    assert server.exported()["w"][0] == (last if lost == "best" else final)["w"][0]
    assert ("which was lost" in server.status()["ended"]) == (lost == "best")

"""A state folder outlives its server."""

import json
import shutil
from contextlib import closing

import pytest
import torch

from tests.fixtures.make_run import build
from tests.harness import ROOT, wait_for
from tests.models import adding, layered, three
from trisafed.client import Client
from trisafed.common.configuration import flatten
from trisafed.server.storage.database import FORMAT, Database
from trisafed.server.storage.migration import upgraded_settings


def wandering(task, model):
    adding([task.round % 3 - 1, 1 / task.round, 0.5])(task, model)


def test_a_run_that_is_killed_again_and_again_ends_like_one_that_was_not(lab):
    flags, settings = ("--preset", "fedyogi", "--rounds", 150), {"averaging.decay": 0.8}
    calm = lab.server(three, *flags, settings=settings, state="calm")
    expected = calm.client("a", three, wandering).result()["w"]
    server = lab.server(three, *flags, settings=settings)
    client = server.client("a", three, wandering)
    for milestone in (5, 40, 75):
        server.wait_for_log(f"round {milestone}:|after round ({milestone}|[6-9][0-9]|1[0-9][0-9])")
        server = server.restart("--keep-serving")
    assert torch.equal(client.result()["w"], expected)
    assert [record["round"] for record in server.rounds()] == list(range(1, 151))


def test_a_killed_run_exports_and_shows_every_closed_round(lab):
    server = lab.server(three, "--preset", "fedavg")
    server.client("a", three, adding(1))
    wait_for(lambda: server.status()["round"] >= 40)
    server.kill()
    status = server.status()
    assert not status["running"]
    assert server.exported()["w"][0] == 1 + status["round"]


def test_a_live_run_exports_while_snapshots_replace_each_other(lab):
    server = lab.server(three, "--preset", "fedavg")
    server.client("a", three, adding(1))
    while (w := server.exported()["w"].tolist())[0] < 200:
        assert w == [w[0], w[0] + 1, w[0] + 2]
    assert len(list((server.state / "uploads").iterdir())) <= 34
    assert len(list((server.state / "models").glob("snapshot-*"))) <= 6 + 2


@pytest.mark.parametrize("run", [None, "format-2"])
def test_other_users_can_read_nothing_in_a_folder_that_was_open_to_them(lab, run):
    state = lab.folder / "state"
    state.mkdir(0o755)
    if run:
        shutil.copyfile(ROOT / "tests/fixtures" / run / "run.db", state / "run.db")
        (state / "run.db").chmod(0o644)
        assert "another" in lab.server(layered).error()
    else:
        assert lab.server(three, insecure=False).address
    readable = [path for path in state.iterdir() if path.stat().st_mode & 0o077]
    assert [path.name for path in readable] == ["server.lock"]


@pytest.fixture
def finished(lab):
    server = lab.server(three, "--rounds", 1)
    server.client("a", three, adding(1)).result()
    assert server.wait() == 0
    return server


def test_another_model_or_other_settings_are_named_and_overwrite_nothing(lab, finished):
    assert "tensor 'early' is in this model but not in that run" in lab.server(layered).error()
    changed = lab.server(three, settings={"train.lr": 0.5})
    assert "train.lr was 0.05 and is now 0.5" in changed.error()
    assert finished.exported()["w"].tolist() == [2, 3, 4]


def test_a_snapshot_that_was_cut_short_is_passed_over(lab, finished):
    torn = [
        finished.state / "models" / name for name in (".snapshot-2.x", "snapshot-2-0.safetensors")
    ]
    for path in torn:
        path.write_bytes(b"torn")
    server = finished.restart("--rounds", 2, "--set", "limits.connections=9")
    assert server.client("a", three, adding(11)).result()["w"][0] == pytest.approx(
        2 + 16.5 * 10 / 11
    )
    assert server.wait() == 0
    assert not any(path.exists() for path in torn)


def test_a_damaged_or_newer_folder_is_never_started_afresh(lab, finished):
    (snapshot,) = (finished.state / "models").glob("snapshot-1-*")
    snapshot.write_bytes(snapshot.read_bytes()[:20])
    assert f"{snapshot} is damaged" in lab.server(three).error()
    Database(finished.state)._sql.execute(f"PRAGMA user_version = {FORMAT + 1}")
    assert "upgrade trisafed" in lab.server(three).error()
    for path in finished.state.glob("run.db*"):
        path.unlink()
    assert "run.db is missing" in lab.server(three).error()
    next(finished.state.glob("mark-*")).unlink()
    assert "but no run.db" in lab.server(three).error()


def test_a_wrong_setting_leaves_no_run_behind_to_conflict_with(lab):
    assert "did you mean 'top_k'" in lab.server(three, settings={"selection.name": "topk"}).error()
    assert lab.server(three, settings={"selection.name": "top_k"}).address


def test_a_restarted_client_remembers_what_it_trained_on(lab):
    server = lab.server(three, settings={"schedule.quorum": 2})  # one task, and then none
    for task in Client(model=three(), labels=lambda: [0, 0, 0], **server.access("a")):
        task.submit(examples=3)
        break
    server.client("a", three, adding(1), labels=lambda: [1, 1, 1])
    # Smoothed, the shares go from (0.8, 0.2) to (0.2, 0.8): 0.6 · log2(4) = 1.2 bits, told as 1.
    server.wait_for_client("a", sre=1)


@pytest.mark.parametrize("name", ["run.db", "models/constant.safetensors"])
def test_export_never_overwrites_the_run(lab, finished, name):
    assert (
        "could overwrite the run"
        in lab.run("export", finished.state, finished.state / name).error()
    )
    assert finished.exported()["w"].tolist() == [2, 3, 4]


def test_a_finished_run_exports_without_its_optimizers_code(lab):
    (lab.folder / "own.py").write_text("from torch.optim import SGD")
    settings = {"optimizer.name": "own:SGD", "optimizer.lr": 2}
    server = lab.server(three, "--rounds", 1, settings=settings)
    server.client("a", three, adding(1)).result()
    assert server.wait() == 0
    (lab.folder / "own.py").unlink()
    assert server.exported()["w"].tolist() == [3, 4, 5]


def test_only_a_server_that_resumes_a_folder_migrates_it(lab):
    state = shutil.copytree(ROOT / "tests/fixtures/format-1", lab.folder / "state")

    def read():
        with closing(Database(state, read_only=True)) as database:
            counts = {client["name"]: client["updates"] for client in database.clients()}
            return database.format, counts, database.rounds(), database.scores("clients")

    found, *before = read()
    assert (found, before[0]) == (1, {"a": 4, "b": 3})
    assert "other settings" in lab.server(build).error()
    assert read()[0] == 1
    with closing(Database(state)) as database:
        stored = upgraded_settings(flatten(database.get("settings")))
    settings = {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in stored.items()
        if not key.startswith("server.")
    }
    assert lab.server(build, settings=settings).address
    assert read() == (FORMAT, *before)

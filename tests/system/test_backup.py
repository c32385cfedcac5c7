"""`trisafed backup` and `restore`, and the privacy that neither they nor `recover` give back."""

import json
import shutil
from contextlib import closing

import pytest
from safetensors.torch import load_file

from tests.fixtures.make_run import matrix
from tests.harness import ROOT
from tests.models import adding, three
from tests.raw_client import RawClient
from tests.storing import FEDAVG, contents, flip, goes_on, refusal, train
from trisafed.server.export import export
from trisafed.server.network.access import Access
from trisafed.server.observing.status import read_status
from trisafed.server.steering import give_order
from trisafed.server.storage.database import Database
from trisafed.server.upkeep.commands import backup, recover, restore, verify


def first_weight(state):
    export(state, out := state.with_suffix(".safetensors"))
    return load_file(out)["w"].flatten()[0].item()


def test_each_backup_of_a_live_run_is_of_one_instant(lab):
    server = lab.server(three, *FEDAVG)
    server.client("a", three, adding(1))
    server.wait_for_log("round 1:")
    rounds, out = 0, lab.folder / "backup"
    while rounds < 100:  # past several snapshots, which free uploads to be overwritten
        shutil.rmtree(out, ignore_errors=True)
        assert "is sound" in verify(server.state)
        backup(server.state, out)
        assert "is sound" in verify(out)
        rounds = read_status(out)["round"]
        assert first_weight(out) == 1 + rounds
    assert not any(path.stat().st_mode & 0o077 for path in (out, *out.rglob("*")))
    assert "exists; a backup needs a new folder" in refusal(backup, server.state, out)
    assert "another server is using" in refusal(restore, out, server.state)


@pytest.mark.parametrize("copy", [backup, shutil.copytree], ids=["backup", "plain copy"])
def test_a_backup_that_is_copied_over_a_run_is_refused_and_restore_deletes_nothing(lab, copy):
    server, out = lab.server(three, *FEDAVG), lab.folder / "backup"
    train(server, 3)
    server.kill()
    copy(server.state, out)
    server = server.restart()
    train(server, 6)
    server.kill()
    shutil.copytree(out, server.state, dirs_exist_ok=True)
    before = contents(server.state)
    assert "as when a backup is copied over a run" in lab.server(three, *FEDAVG).error()
    assert contents(server.state) == before

    command = lab.run("restore", out, server.state)
    command.result()
    assert command.out.startswith("Restored the run at round 3")
    assert set(before.values()) <= set(contents(server.state).values())
    assert goes_on(lab) == (4, 5, 4)


def test_a_damaged_run_is_not_backed_up_and_a_damaged_backup_is_not_restored(lab):
    state = shutil.copytree(ROOT / "tests/fixtures/format-3", lab.folder / "state")
    out = lab.folder / "backup"
    lab.run("backup", state, out).result()
    flip(path := next(out.glob("uploads/*")))
    before = contents(state)
    assert f"{path} is damaged" in lab.run("verify", out).error()
    assert f"{path} is damaged" in refusal(restore, out, state)
    assert f"{path} is damaged" in refusal(backup, out, lab.folder / "second")
    assert contents(state) == before
    assert not any(lab.folder.rglob(".unfinished*")) and not (lab.folder / "second").exists()


def test_restoring_keeps_later_revocations_or_says_that_it_cannot(lab):
    server, out = lab.server(three, insecure=False), lab.folder / "backup"
    authority = json.loads(server.invite("gone").read_text())["authority"]
    backup(server.state, out)
    server.kill()
    with closing(Access(server.state)) as access:
        access.revoke("gone")
    assert "Later invites and revocations stand" in restore(out, server.state)
    assert "revoke again" in restore(out, lab.folder / "elsewhere")
    for name, invited in (("state", []), ("elsewhere", ["gone"])):
        assert lab.server(three, insecure=False, state=name).address
        with closing(Access(lab.folder / name)) as access:
            assert (access.names(), access.entrance().authority) == (invited, authority)


def test_an_earlier_format_is_backed_up_as_it_is_and_restored_whole(lab):
    state = shutil.copytree(ROOT / "tests/fixtures/format-2", lab.folder / "old")
    before, weight = contents(state), first_weight(state)
    backup(state, out := lab.folder / "backup")
    assert contents(state) == before
    with closing(Database(out, read_only=True)) as database:
        assert database.format == 2
    restore(out, lab.folder / "state")
    assert "no checksums" not in verify(lab.folder / "state")
    with closing(Database(lab.folder / "state", read_only=True)) as database:
        assert None not in database.get("files").values()
    server = lab.server(matrix)
    assert server.address
    assert give_order(server.state, "rollback") == "The run is at round 4. Kept rounds: 0, 1, 2, 3."
    assert first_weight(server.state) == weight


def test_privacy_that_was_spent_stays_spent(lab):
    # With a noise multiplier of 2, ε is 1.99, 2.94 and 3.71 after one, two and three rounds.
    privacy = {"epsilon": 10, "delta": 1e-5, "noise": 2, "clients": 1, "clip": 1}
    settings = {f"privacy.{key}": value for key, value in privacy.items()}
    state, out, elsewhere = (lab.folder / name for name in ("state", "backup", "elsewhere"))

    def one_round():
        server = lab.server(three, settings=settings | {"schedule.round_seconds": 3600})
        client = RawClient(server.address, "a", three())
        client.push(client.chunks(client.task()))
        give_order(state, "stop")
        server.kill()

    def spent(folder):
        with closing(Database(folder, read_only=True)) as database:
            return round(database.last_round()["epsilon"], 2)

    one_round()
    backup(state, out)
    one_round()
    assert "is a backup of a private run" in lab.server(three, state="backup").error()
    shutil.copytree(out, elsewhere)
    assert "Give --spent EPSILON" in refusal(restore, out, elsewhere)
    restore(out, elsewhere, spent=2.94)
    assert (spent(out), spent(state), spent(elsewhere)) == (1.99, 2.94, 2.94)

    for path in state.glob("run.db*"):  # so that only the mark can tell
        path.unlink()
    assert "ε=2.94 stays spent" in restore(out, state, spent=0)
    assert first_weight(state) == first_weight(out)
    one_round()
    assert spent(state) == 3.71

    next(state.glob("uploads/*")).unlink()
    assert "ε=3.71 stays spent" in recover(state)
    assert (spent(state), first_weight(state)) == (3.71, first_weight(out))

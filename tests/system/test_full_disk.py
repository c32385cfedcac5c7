"""A file system that is really full, at each point where the server writes."""

import os
import shutil
import subprocess

import grpc
import numpy as np
import pytest

from tests.harness import PATIENCE, wait_for
from tests.models import layered, three
from tests.raw_client import RawClient
from trisafed.cli.health import require_serving
from trisafed.client import Client
from trisafed.common.errors import TrisaFedError
from trisafed.server.steering import give_order


@pytest.fixture
def disk(lab):
    """A small tmpfs at `state`. Calling it leaves that many bytes free, or None for all."""
    path = lab.folder / "state"
    path.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=80m", "tmpfs", path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs needs root")

    def leave(free):
        (path / "filler").unlink(missing_ok=True)
        if free is not None:
            with (path / "filler").open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(path).free - free)

    yield leave
    subprocess.run(["umount", "--lazy", path], check=True)


def join(server, model):
    """A client with a task, once the server has nothing more to write about it."""
    client = RawClient(server.address, "a", model())
    task = client.task()
    wait_for(lambda: server.status()["awaiting"] == "updates from a")
    return client, task


def turned_away(client, task):
    with pytest.raises(grpc.RpcError) as caught:
        client.push(client.chunks(task))
    assert caught.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    return caught.value.details()


@pytest.mark.parametrize(
    ("model", "free", "cause", "result"),
    [
        (layered, 2**20, "No space left on device", {"early": [1], "late": [1]}),
        # One page takes the upload, and leaves none for the journal.
        (three, os.sysconf("SC_PAGESIZE"), "database or disk is full", {"w": [2, 3, 4]}),
    ],
    ids=["upload", "journal"],
)
def test_no_room_means_no_receipt_and_no_litter(lab, disk, model, free, cause, result):
    server = lab.server(model, "--preset", "fedavg")
    client, task = join(server, model)
    disk(free)
    assert cause in turned_away(client, task)
    wait_for(lambda: not any(server.state.glob("uploads/*")))
    server.kill()
    assert server.status()["round"] == 0
    disk(None)
    server = server.restart()
    client = RawClient(server.address, "a", model())
    assert client.push(client.chunks(client.task())) == 1
    client.task()
    assert {name: w.unique().tolist() for name, w in server.exported().items()} == result


@pytest.mark.parametrize("killed", [False, True])
def test_no_room_for_a_snapshot_loses_nothing(lab, disk, killed):
    # With its average, a snapshot takes the room of two uploads. Rounds 2 and 4 make one due.
    settings = {"averaging.decay": 0.5, "server.keep_versions": 0}
    server = lab.server(layered, "--preset", "fedavg", settings=settings)
    client, task = join(server, layered)
    for number in range(1, 5):
        if number == 4:
            disk(2_000_000)
        assert client.push(client.chunks(task)) == number
        task = client.task()
    server.wait_for_log("cannot write to .* will keep trying")
    if killed:
        server.kill()
    assert len(list(server.state.glob("uploads/*"))) == 2
    disk(None)
    if killed:
        server = server.restart()
        client = RawClient(server.address, "a", layered())
    wait_for(lambda: not any(server.state.glob("uploads/*")))
    header, pieces = client.pull()
    assert (header.version, set(np.frombuffer(b"".join(pieces), "<f4"))) == (4, {4})


def test_a_roll_back_without_room_says_so_and_kept_versions_give_way(lab, disk):
    server = lab.server(layered, "--preset", "fedavg", settings={"averaging.decay": 0.5})
    client, task = join(server, layered)
    for number in range(1, 4):
        assert client.push(client.chunks(task)) == number
        task = client.task()
    disk(2_000_000)
    with pytest.raises(TrisaFedError, match=r"cannot write to .*No space left"):
        give_order(server.state, "rollback", 1)
    assert client.push(client.chunks(task)) == 4
    wait_for(lambda: any(server.state.glob("models/snapshot-4-*")))
    assert give_order(server.state, "rollback") == "The run is at round 4. Kept rounds: 2."


def test_a_skip_that_cannot_be_stored_is_repeated_without_haste(lab, disk, caplog):
    server = lab.server(three, "--preset", "fedavg", settings={"limits.requests_per_second": 12})
    tasks = iter(Client(model=three(), **server.access("a")))
    task = next(tasks)
    wait_for(lambda: server.status()["awaiting"] == "updates from a")
    disk(0)
    task.skip()  # it cannot be stored, so each stream that repeats it is broken off
    wait_for(lambda: server.log.count("a joined") >= 6)
    disk(None)
    assert next(tasks).submit(examples=1)
    tasks.close()
    assert "requests a second" not in caplog.text


def test_health_says_when_the_disk_is_full_and_when_it_has_room_again(lab, disk):
    server = lab.server(layered)

    def trouble():
        try:
            return require_serving(server.address, None, PATIENCE)
        except TrisaFedError as error:
            return str(error)

    assert not trouble()
    disk(2**20)  # less than an update needs, though no client has tried yet
    assert "its disk is full or failing" in wait_for(trouble)
    disk(None)
    wait_for(lambda: not trouble())

"""Clients carry on when the server has gone back in time, as with a restored backup."""

import shutil

import pytest

from tests.harness import wait_for
from tests.models import shift, three
from trisafed.client import Client
from trisafed.client.memory import Memory
from trisafed.client.statistics import Census


@pytest.mark.parametrize("later_tasks", [0, 2])
def test_a_task_that_a_backup_reopens_does_not_hang_the_run(lab, later_tasks):
    # A quorum of two holds round 1 open, so that no task follows the first update.
    settings = {} if later_tasks else {"schedule.quorum": 2}
    server = lab.server(three, "--preset", "fedavg", settings=settings)
    model = three()
    tasks = iter(Client(model=model, **server.access("a")))
    task = next(tasks)
    server = server.restart()
    wait_for(lambda: "a joined" in server.log)
    server.kill()
    backup = shutil.copytree(server.state, lab.folder / "backup")
    server = server.restart()
    shift(model, 1)
    assert task.submit(examples=1)
    for _ in range(later_tasks):
        assert next(tasks).submit(examples=1)
    server.kill()
    shutil.rmtree(server.state)
    backup.rename(server.state)
    server = server.restart("--rounds", 1, "--set", "schedule.quorum=1")
    for task in tasks:
        shift(model, 5)
        task.submit(examples=1)
    assert model.w.tolist() == [6, 7, 8]


def test_a_client_clears_away_what_it_was_writing_when_it_was_killed(tmp_path):
    Memory(tmp_path, "run", "a").remember(Census(3), {})
    (folder,) = tmp_path.glob("runs/*")
    (folder / ".local-layers.safetensors.draft").write_bytes(b"torn")
    assert Memory(tmp_path, "run", "a").trained_on == Census(3)
    assert [path.name for path in folder.iterdir()] == ["trained-on.json"]

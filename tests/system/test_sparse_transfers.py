"""topk uploads, and downloads of only the blocks that changed."""

import signal

import numpy as np
import pytest
import torch

from tests.harness import wait_for
from tests.models import adding, holding, layered
from trisafed.client import Client


def wide():
    return holding(w=torch.zeros(1280))


def test_topk_sends_a_twentieth_and_what_it_leaves_out_comes_later(lab):
    server = lab.server(
        wide, "--preset", "fedavg", "--rounds", 20, settings={"wire.upload": "topk"}
    )
    change = torch.arange(1280) % 20 - 30.0  # exact in topk's 14 bits
    model, seen = wide(), []
    for task in Client(model=model, **server.access("a")):
        seen.append(model.w.detach().clone())
        adding(change if task.round == 1 else 0)(task, model)
    assert torch.equal(seen[1], change * (change == -30))
    assert torch.equal(seen[2], change * (change <= -29))
    assert torch.equal(model.w, change)
    assert {record["shares"][0]["bytes"] for record in server.rounds()} == {64 * 4}


def test_a_refused_topk_update_leaves_no_residual(lab):
    server = lab.server(wide, "--preset", "fedavg", "--rounds", 1, settings={"wire.upload": "topk"})
    changes = iter([1e30, 0])
    client = server.client("a", wide, lambda task, model: adding(next(changes))(task, model))
    assert not client.result()["w"].any()


def test_topk_cannot_carry_parameters(lab):
    server = lab.server(layered, "--preset", "paper", settings={"wire.upload": "topk"})
    assert "topk" in server.error()


def table():
    torch.manual_seed(0)
    return torch.nn.Embedding(5000, 128)


# The rows' offsets are all 1, which `float` compresses.
@pytest.mark.parametrize(
    ("download", "row_bytes"), [("lossless", 512), ("int8", 132), ("int4", 68), ("float", 20)]
)
def test_only_the_rows_that_changed_come_down(lab, download, row_bytes):
    settings = {"wire.download": download, "schedule.synchronous": False, "schedule.buffer": 1}
    server = lab.server(
        table, "--preset", "fedavg", "--rounds", 8, "--min-clients", 2, settings=settings
    )
    expected, model = table().weight.detach(), table()
    release, record = lab.folder / "release", lab.folder / "lagging"

    def lag(task, model):
        if task.round == 1:
            print("holds version 0")
            wait_for(release.exists)
        else:
            torch.save((task.round, model.weight), record)
            print("has saved what it pulled")
            signal.pause()
        task.skip()

    other = server.client("b", table, lag)
    history = {}
    for task in Client(model=model, **server.access("a")):
        assert torch.allclose(model.weight, expected, atol=0.15 if download == "int4" else 0.01)
        history[task.round] = model.weight.detach().clone()
        wait_for(lambda: other.out)
        if task.round == 6:
            release.touch()
            wait_for(lambda: "has saved" in other.out)
            other.kill()
        rows = slice(task.round, None, 1000)
        model.weight.data[rows] += 1
        expected[rows] += 1
        task.submit(examples=1)
    down = np.diff([closed["bytes_down"] for closed in server.rounds()])
    assert down[:4] == pytest.approx([5 * row_bytes + 5000 / 8] * 4, abs=100)
    assert down[4] < 4 * 25 * row_bytes + 5000  # with a client that is five versions behind
    round_seen, weights = torch.load(record)
    assert torch.allclose(weights, history[round_seen], atol=1e-6)
    assert torch.allclose(model.weight, expected, atol=1e-5)

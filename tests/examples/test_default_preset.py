"""What keeps the default preset from ending worse than FedAvg."""

import pytest
import torch
from torch import nn

from benchmarks.tasks.run import run
from tests.models import adding, three
from trisafed.common.settings import Layers
from trisafed.common.tensors import describe
from trisafed.server.rules.layers import deep_tensors


def test_a_rare_class_is_not_taken_for_a_common_one(lab):
    # Saying "common" every time gives 90%, and taking the classes as equally common gives 82%.
    result = lab.spawn(lambda: run("imbalanced", 3, "trisafed", 0, 1, lab.folder)).result()
    assert result["score"] > 0.91


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        # What is carried over is 0, then 6/2, then (3 + 6)·2/3.
        ({}, 1 + 6 + 9 + 12),
        ({"optimizer.momentum": 0.5}, 1 + 6 + 9 + 10.5),
        ({"optimizer.lr": 1}, 1 + 3 * 6),
        ({"schedule.buffer": 1}, 1 + 3 * 6),
    ],
)
def test_momentum_builds_up_unless_it_could_overshoot(lab, settings, expected):
    server = lab.server(three, "--rounds", 3, settings=settings | {"averaging.decay": 0})
    assert server.client("a", three, adding(6)).result()["w"][0] == pytest.approx(expected)


def test_clients_that_reach_the_optimum_at_once_stay_there(lab):
    server = lab.server(three, "--rounds", 4)
    client = server.client("a", three, lambda task, m: adding(7 - m.w.data)(task, m))
    assert client.result()["w"].tolist() == [7, 7, 7]


def test_small_models_and_adapters_travel_whole():
    def deep(width, frozen=1):
        model = nn.Sequential(nn.Linear(8, width), nn.Linear(width, width), nn.Linear(width, 2))
        model.base = nn.Parameter(torch.zeros(frozen), requires_grad=False)
        return deep_tensors(describe(model), Layers())

    assert deep(256) == {"1.weight", "1.bias"}
    assert deep(128) == set()
    assert deep(256, frozen=1_000_000) == set()

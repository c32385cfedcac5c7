"""What keeps the default preset from ending worse than FedAvg."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.models import adding, three
from trisafed.client import Client
from trisafed.common.data.examples import Examples
from trisafed.common.settings import Layers
from trisafed.common.supervised import score
from trisafed.common.tensors import describe
from trisafed.server.rules.layers import deep_tensors


def small_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))


def overlapping(rows, rare_share):
    labels = (torch.arange(rows) < rare_share * rows).long()
    return Examples(torch.randn(rows, 8) + 0.6 * labels[:, None], labels)


def test_a_rare_class_is_not_taken_for_a_common_one(lab):
    torch.manual_seed(0)
    server = lab.server(small_mlp, "--epochs", 8, "--min-clients", 3)

    def take_part(data, access):
        Client(model=(model := small_mlp()), **access).fit(data)
        return model

    for share in (0.02, 0.1, 0.18):
        site = lab.spawn(partial(take_part, overlapping(900, share), server.access(f"at-{share}")))
    # Saying "common" every time gives 90%, and taking the classes as equally common gives 82%.
    assert score(site.result(), overlapping(20_000, 0.1))[1]["accuracy"] > 0.91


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

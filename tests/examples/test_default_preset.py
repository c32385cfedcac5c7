"""What keeps the default preset from ending worse than FedAvg."""

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.tasks.run import run
from tests.models import adding, three
from trisafed.common.settings import Layers, Optimizer
from trisafed.common.tensors import describe
from trisafed.server.learning.planning import plan_layout
from trisafed.server.learning.stepping import Paced, build_optimizer
from trisafed.server.rules.layers import deep_tensors


def test_a_rare_class_is_not_taken_for_a_common_one(lab):
    # Saying "common" every time gives 90%, and taking the classes as equally common gives 82%.
    result = lab.spawn(lambda: run("imbalanced", 3, "trisafed", 0, 1, lab.folder)).result()
    assert result["score"] > 0.91


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([11, 11, 11], 34 - 12 / 64),  # straight on: the lag of 1 + 11 all but goes
        ([11, 11, -11], 12 + 10 / 6),  # turning back: the decay is 2/12
    ],
)
def test_the_average_catches_up_with_a_model_that_goes_straight(lab, steps, expected):
    server = lab.server(three, "--rounds", 3)
    client = server.client("a", three, lambda task, m: adding(steps[task.round - 1])(task, m))
    assert client.result()["w"][0] == pytest.approx(expected)


def paced(weights):
    layout = plan_layout(describe(three()), Layers())
    return Paced(build_optimizer(Optimizer(), layout, [weights]), layout)


def test_a_late_change_is_taken_in_full_but_not_at_once():
    weights = np.zeros(3, np.float32)
    optimizer = paced(weights)
    optimizer.step({0: np.full(3, -8, np.float32)}, now=0.5)
    assert weights.tolist() == [4, 4, 4]
    state, optimizer = optimizer.state(), paced(weights)
    optimizer.restore(
        state
        | {
            "held": {"0": torch.from_numpy(state["held"][0])},
            "optimizer": {"steps": {}, "moments": {}},
        }
    )
    for _ in range(300):
        optimizer.step({0: np.zeros(3, np.float32)}, now=1)
    assert weights == pytest.approx([8, 8, 8])


@pytest.mark.parametrize("staleness", [1, 2, 3, 10, 30])
def test_late_corrections_of_the_same_error_settle(staleness):
    weights = np.ones(3, np.float32)
    optimizer, versions = paced(weights), [weights.copy()] * (1 + staleness)
    for _ in range(100 * (1 + staleness)):  # each client goes all the way to 0
        optimizer.step({0: versions[-1 - staleness].copy()}, now=1 / (1 + staleness))
        versions.append(weights.copy())
    assert np.abs(versions[-20:]).max() < 0.01


def test_small_models_and_adapters_travel_whole():
    def deep(width, frozen=1):
        model = nn.Sequential(nn.Linear(8, width), nn.Linear(width, width), nn.Linear(width, 2))
        model.base = nn.Parameter(torch.zeros(frozen), requires_grad=False)
        return deep_tensors(describe(model), Layers())

    assert deep(256) == {"1.weight", "1.bias"}
    assert deep(128) == set()
    assert deep(256, frozen=1_000_000) == set()

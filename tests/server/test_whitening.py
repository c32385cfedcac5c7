import numpy as np
import pytest
import torch

from tests.models import holding
from trisafed.common.settings import Layers
from trisafed.common.tensors import describe, shaped_view
from trisafed.server.learning.planning import plan_layout
from trisafed.server.learning.whitening import whiten


def whitened(change, max_gain=32, is_head=False):
    change = torch.as_tensor(change, dtype=torch.float32)
    model = holding(w=change) if is_head else holding(w=change, head=torch.zeros(1, 1))
    group, *_ = plan_layout(describe(model), Layers())
    flat = group.zeros()
    view = shaped_view(flat, group.slots[0]).copy_(change)
    whiten(group, flat, max_gain)
    return view


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_the_strongest_direction_stays_and_a_weak_one_is_raised_at_any_scale(scale):
    # With a gain of at most 2, a direction half as strong gains √((1 + ¼)/(¼ + ¼)).
    found = whitened(scale * torch.tensor([[0, 4.0, 0], [-2, 0, 0]]), max_gain=2) / scale
    assert found.flatten().tolist() == pytest.approx([0, 4, 0, -2 * 2.5**0.5, 0, 0], abs=1e-5)


@pytest.mark.parametrize("shape", [(20, 50), (50, 20), (8, 3, 3, 3)])
def test_it_is_the_formula_on_each_singular_value(shape):
    torch.manual_seed(0)
    change = torch.randn(shape) + 2
    left, values, right = torch.linalg.svd(change.flatten(1).double(), full_matrices=False)
    raised = values * ((1 + 32**-2) / ((values / values[0]) ** 2 + 32**-2)).sqrt()
    assert torch.allclose(whitened(change).flatten(1).double(), left * raised @ right, atol=5e-3)


@pytest.mark.parametrize(
    "change",
    [torch.arange(300.0), torch.full((200, 300), 0.1), torch.zeros(4, 4), torch.ones(1, 9)],
    ids=["vector", "one direction", "nothing", "one row"],
)
def test_a_change_with_one_direction_or_none_is_fedavgs(change):
    assert torch.equal(whitened(change), change)


@pytest.mark.parametrize("shape", [(300, 16), (16, 300)])
def test_values_that_no_client_changed_stay_untouched(shape):
    torch.manual_seed(0)
    change = torch.randn(shape)
    change[::3], change[:, ::4] = 0, 0
    change = change.tril(5)
    assert torch.equal(whitened(change) == 0, change == 0)


def test_the_head_is_left_alone_since_its_outputs_may_have_other_units():
    change = torch.tensor([[30.0, 0], [0, 1]])
    assert torch.equal(whitened(change, is_head=True), change)


def test_clients_that_go_all_the_way_each_round_still_converge():
    error = torch.from_numpy(
        np.random.default_rng(0).normal(size=(30, 40)) * np.logspace(0, -2, 40)
    )
    error = error.float()
    for _ in range(8):
        before = torch.linalg.matrix_norm(error, 2)
        error = error - whitened(error)
        assert torch.linalg.matrix_norm(error, 2) < 0.9 * before

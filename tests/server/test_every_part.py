"""What holds for each registered selector, optimizer and codec, so for a new one too."""

import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from trisafed.common.codecs import CODECS, decode_piece
from trisafed.common.layout import BLOCK
from trisafed.common.settings import Layers, Optimizer, Selection
from trisafed.common.tensors import describe
from trisafed.server.learning.planning import plan_layout
from trisafed.server.learning.stepping import build_optimizer
from trisafed.server.parts import OPTIMIZERS, SELECTORS
from trisafed.server.rules.selectors import Candidate, Pool
from trisafed.server.storage.snapshots import load_tree, save_tree

reports = st.tuples(
    st.floats(0, 100) | st.just(math.inf), st.none() | st.integers(1, 10**12), st.floats(0, 1e6)
)


@pytest.mark.parametrize("name", SELECTORS)
@given(fleet=st.lists(reports, min_size=1, max_size=6))
def test_a_selector_starts_someone_in_an_idle_fleet_and_follows_its_seed(name, fleet):
    idle = [Candidate(str(number), *report) for number, report in enumerate(fleet)]
    first, second = (
        SELECTORS[name](Pool(idle, [], 2, random.Random(0), Selection())) for _ in range(2)
    )
    assert first == second
    assert 0 < len(first) == len(set(first) & set(idle))


LAYOUT = plan_layout(describe(nn.Linear(16, 16)), Layers())  # a group each for weight and bias


def start(name, values=None):
    weights = [array.copy() for array in values or (group.zeros() for group in LAYOUT)]
    return build_optimizer(Optimizer(name=name), LAYOUT, weights), weights


def gradients(seed):
    rng = np.random.default_rng(seed)
    return {i: rng.normal(size=group.size).astype(group.dtype) for i, group in enumerate(LAYOUT)}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_goes_downhill_and_leaves_what_no_update_carried(name):
    optimizer, weights = start(name)
    optimizer.step(gradients(0))
    assert all(weights[index] @ gradient < 0 for index, gradient in gradients(0).items())
    bias = weights[1].copy()
    optimizer.step({0: gradients(1)[0]})
    assert np.array_equal(weights[1], bias)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_goes_on_from_its_stored_state_as_if_it_had_not_stopped(name, tmp_path):
    optimizer, weights = start(name)
    optimizer.step(gradients(0))
    save_tree(tmp_path / "state", optimizer.state())
    resumed, resumed_weights = start(name, weights)
    resumed.restore(load_tree(tmp_path / "state"))
    for each in (optimizer, resumed):
        each.step(gradients(1))
    assert all(map(np.array_equal, weights, resumed_weights))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CODECS)
def test_a_codec_keeps_its_size_the_direction_and_zeros(name, dtype):
    def round_trip(values):
        data = CODECS[name].encode(values.copy(), np.random.default_rng(0))
        return decode_piece(name, data.tobytes(), slice(0, len(values)), dtype)

    values = np.random.default_rng(0).normal(size=3 * BLOCK).astype(dtype)
    decoded = round_trip(values)
    assert decoded.dtype == dtype
    assert np.linalg.norm(decoded - values) < 0.9 * np.linalg.norm(values)
    assert not round_trip(np.zeros_like(values)).any()

import math

import numpy as np
import pytest
import torch

from trisafed.client.statistics import Census


def test_symmetric_sre():
    # Smoothed: p = (1/2, 1/2) and q = (1/4, 3/4). The two KLs are 0.207519 and 0.188722 bits.
    now, then = Census.of([0, 0, 0, 1, 1, 1]), Census.of([1, 1])
    assert now.sre(then, "symmetric") == pytest.approx(0.198120, abs=1e-6)
    assert then.sre(now, "symmetric") == pytest.approx(0.198120, abs=1e-6)


def test_the_papers_sre():
    # 1/2 · log2(1.5 / 1) + 1/2 · log2(1.5 / 2)
    assert Census.of([0, 1]).sre(Census.of([1]), "paper") == pytest.approx(0.084963, abs=1e-6)


@pytest.mark.parametrize("form", ["symmetric", "paper"])
def test_sre_is_zero_for_steady_data_and_unset_before_any_training(form):
    census = Census.of([0, 1, 1])
    assert census.sre(census, form) == 0
    assert census.sre(None, form) is None


def test_without_categories_sre_is_the_share_of_new_data():
    assert Census.of(np.linspace(0, 1, 100)).sre(Census(75), "symmetric") == 0.25
    assert Census().sre(Census(75), "symmetric") == 0


@pytest.mark.parametrize(
    ("labels", "bits"),
    [([0, 0, 1, 2], 1.5), (["a"] * 3, 0), (range(8), 3), ([0.5, 1.5], None), ([], None)],
)
def test_entropy(labels, bits):
    assert Census.of(labels).entropy == bits


@pytest.mark.parametrize(
    "labels",
    [
        [0, 1, 1],
        ["0", "1", "1"],
        np.array(["0", "1", "1"]),
        iter([0, 1, 1]),
        [False, True, True],
        torch.tensor([0, 1, 1], dtype=torch.bfloat16),
        torch.tensor([[0], [1], [1]]),
        list(torch.tensor([0, 1, 1])),
        torch.tensor([[1, 0], [0, 1], [0, 1]]),
        [[1, 0], [0, 1], [0, 1]],
        [[0, 1], [], [1]],
    ],
)
def test_labels_count_the_same_in_any_form(labels):
    assert Census.of(labels) == Census(3, {"0": 1, "1": 2})


def test_whole_amounts_and_gaps_are_not_classes():
    assert Census.of(np.arange(10_000.0, 10_100.0)) == Census(100)
    assert Census.of([1.0, math.nan]) == Census(2)

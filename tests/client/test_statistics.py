import math

import numpy as np
import pytest
import torch

from trisafed.client.statistics import Census, label_entropy, self_relative_entropy


def test_symmetric_sre():
    # Smoothed: p = (1/2, 1/2) and q = (1/4, 3/4). The two KLs are 0.207519 and 0.188722 bits.
    now, then = {"a": 3, "b": 3}, {"b": 2}
    assert self_relative_entropy(now, then, "symmetric") == pytest.approx(0.198120, abs=1e-6)
    assert self_relative_entropy(then, now, "symmetric") == pytest.approx(0.198120, abs=1e-6)


def test_the_papers_sre():
    # 1/2 · log2(1.5 / 1) + 1/2 · log2(1.5 / 2)
    sre = self_relative_entropy({"a": 1, "b": 1}, {"b": 1}, "paper")
    assert sre == pytest.approx(0.084963, abs=1e-6)


def test_what_is_told_is_too_coarse_to_give_label_counts_away():
    assert label_entropy({"a": 1, "b": 3}) == pytest.approx(0.811278, abs=1e-6)
    assert {Census.of([0] * ill + [1] * (1000 - ill)).entropy for ill in range(160, 290)} == {0.75}
    assert Census.of([0, 0, 0, 1, 1, 1]).sre(Census.of([1, 1]), "symmetric") == 0.2
    assert Census.of(range(9)).entropy == math.log2(9)  # not rounded up past what is possible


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

import math
import random

import numpy as np
import pytest
import torch

from trisafed.client.statistics import Census, Reporter, label_entropy, self_relative_entropy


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
    assert Census.of([0, 0, 0, 1, 1, 1]).sre(Census.of([1, 1]), "symmetric") == 0  # 0.198 < 1/2
    assert Census.of(range(9)).entropy == math.log2(9)  # not rounded up past what is possible


def two_classes(ill, examples):
    counts = {"ill": ill, "well": examples - ill}
    return Census(examples, {label: count for label, count in counts.items() if count})


def test_sre_is_told_as_a_power_of_two_unless_chance_explains_it():
    then = two_classes(200, 1000)
    told = [two_classes(ill, 1000).sre(then, "symmetric") for ill in (210, 220, 300, 800)]
    assert told == [0, 2**-9, 2**-5, 1]  # exactly 0.00044, 0.0017, 0.039 and 1.2 bits


def fewest_counts_that_fit(form, batch, reports_a_task, share, seed):
    """A site grows from 300 examples to 420, and an observer keeps every history that fits."""
    rng, reporter, ill, examples = random.Random(seed), Reporter(form), 60, 300
    trained, counted, sre, fewest = two_classes(ill, examples), examples, 0, math.inf
    possible = {(n, n) for n in range(150) if two_classes(n, 300).entropy == trained.entropy}
    for report in range(1, 120 // batch + 1):
        ill, examples = ill + sum(rng.random() < share for _ in range(batch)), examples + batch
        now = two_classes(ill, examples)
        possible = {(then, n + more) for then, n in possible for more in range(batch + 1)}
        told = reporter.report(now, trained)
        if examples >= counted * 17 / 16:
            counted, sre = examples, told.sre
            possible = {
                (then, n)
                for then, n in possible
                if two_classes(n, examples).sre(two_classes(then, trained.examples), form) == sre
            }
        assert (told.examples, told.sre) == (examples, sre)  # in between, it tells nothing new
        if report % reports_a_task == 0:
            trained, counted, sre = now, examples, 0
            possible = {
                (n, n) for _, n in possible if two_classes(n, examples).entropy == now.entropy
            }
        counts = {min(n, examples - n) for _, n in possible}
        assert min(ill, examples - ill) in counts
        fewest = min(fewest, len(counts))
    return fewest


@pytest.mark.parametrize("form", ["symmetric", "paper"])
@pytest.mark.parametrize("growth", [(1, 25, 0.2), (1, 40, 0.7), (10, 2, 0.2), (25, 1, 0.5)])
def test_all_that_a_growing_site_tells_leaves_its_label_counts_open(form, growth):
    assert fewest_counts_that_fit(form, *growth, seed=0) >= 10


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

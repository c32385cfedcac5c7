"""Tables as they come: unequal units, raw targets, and classes that are rare or new."""

import copy
from functools import partial
from itertools import pairwise

import torch
from torch import nn

from benchmarks.suite.benchmark import HELD_OUT, TUNING, Benchmark, Data, fleet, made_once
from benchmarks.suite.loops import ADAM, SGD, BuiltIn, OwnLoop
from benchmarks.suite.metrics import ACCURACY, AUC, RMSE, WORST_R2
from trisafed.common.data.examples import Examples


def mlp(*widths):
    layers = [layer for ends in pairwise(widths) for layer in (nn.Linear(*ends), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _table(sizes, columns, label, tests_per_row):
    """Each site's columns have their own means, and the test rows mix the sites as they are."""
    sites, tests = [], []
    for size in sizes:
        means = 0.4 * torch.randn(columns)
        sites.append(label(means + torch.randn(size, columns)))
        tests.append(label(means + torch.randn(tests_per_row * size, columns)))
    return Data.of(sites, tests)


@made_once
def mixed_units():
    weights, units = torch.randn(32, 4) / 32**0.5, torch.tensor([1000.0, 1, 1, 1])

    def label(rows):
        return rows, (rows @ weights + 0.3 * torch.randn(len(rows), 4)) * units

    return _table([800, 400, 200, 100], 32, label, tests_per_row=2)


@made_once
def raw_columns():
    weights, units = 0.7 * torch.randn(20), torch.logspace(-1, 2.5, 20)

    def label(rows):
        return rows * units, torch.bernoulli((rows @ weights).sigmoid()).long()

    return _table([900, 600, 300, 200, 100, 60], 20, label, tests_per_row=3)


@made_once
def raw_targets():
    weights = torch.randn(10) / 10**0.5

    def label(rows):
        signal = rows @ weights + 0.5 * rows[:, 0] * rows[:, 1] + rows[:, 2].abs() - 0.8
        return rows, (10_000 + 1000 * signal + 200 * torch.randn(len(rows)))[:, None]

    return _table([700, 500, 250, 100], 10, label, tests_per_row=2)


@made_once
def rare_class():
    weights = torch.tensor([0.7, -0.55, 0.45, 0.4, -0.3, 0.25, 0, 0, 0, 0])

    def label(rows):
        rows[:, -2:] = (rows[:, -2:] > 0.5).float()
        risk = rows @ weights + 0.6 * rows[:, -1]
        return rows, torch.bernoulli((risk - risk.mean() - 4.1).sigmoid()).long()

    return _table([4000, 1200, 300], 10, label, tests_per_row=3)


@made_once
def _centres():
    """The old classes are easy, so sites with no others have next to nothing to learn.

    Each new class lies close to an old one, so that accuracy has no easy ceiling.
    """
    old = 1.5 * torch.randn(8, 20)
    return torch.cat([old, old[:2] + 0.75 * torch.randn(2, 20)])


def _clusters(count, classes):
    labels = torch.randint(classes, (count,))
    return _centres()[labels] + torch.randn(count, 20), labels


@made_once
def new_classes():
    return Data.of([_clusters(640, classes) for classes in (8, 8, 10)], [_clusters(4000, 10)])


@made_once
def knows_old_classes():
    examples = Examples(*_clusters(2000, 8))
    return OwnLoop(ADAM, lr=0.01, batch_size=64).pretrain(mlp(20, 64, 10), examples, passes=15)


def _rare(name, half, passes, is_costly=False):
    """The speeds are equal, so that every seed makes the same number of passes."""
    return Benchmark(
        name,
        f"An MLP on 3% positives at sites of 4,000, 1,200 and 300 rows, for {passes} passes",
        half,
        AUC,
        fleet(3, fastest=2000, spread=1, seconds=2.1 * passes, scores=passes / 2),
        rare_class,
        partial(mlp, 10, 128, 64, 2),
        BuiltIn(),
        is_costly,
        validation=550,
    )


PROBLEMS = [
    Benchmark(
        "mixed-units",
        "Linear(32, 4) at four sites, with one output in units 1,000 times larger",
        HELD_OUT,
        WORST_R2,
        fleet(4, fastest=600, spread=4, seconds=60),
        mixed_units,
        partial(nn.Linear, 32, 4),
        OwnLoop(SGD, lr=0.05, batch_size=32),
    ),
    Benchmark(
        "raw-columns",
        "Logistic regression with Adam at six sites, on columns whose units are 3,000 times apart",
        TUNING,
        ACCURACY,
        fleet(6, fastest=600, spread=5, seconds=65),
        raw_columns,
        partial(nn.Linear, 20, 1),
        OwnLoop(ADAM, lr=0.003, batch_size=32),
    ),
    Benchmark(
        "raw-targets",
        "An MLP with Adam at four sites, on raw targets near 10,000",
        HELD_OUT,
        RMSE,
        fleet(4, fastest=500, spread=2, seconds=75),
        raw_targets,
        partial(mlp, 10, 32, 32, 1),
        OwnLoop(ADAM, lr=0.03, batch_size=32),
    ),
    Benchmark(
        "new-classes",
        "An MLP pretrained on 8 classes, at three equal sites of which one holds 2 more",
        TUNING,
        ACCURACY,
        fleet(3, fastest=400, spread=2, seconds=120),
        new_classes,
        lambda: copy.deepcopy(knows_old_classes()),
        OwnLoop(SGD, lr=0.1, batch_size=32),
    ),
    _rare("rare-class", TUNING, passes=50),
    _rare("rare-class-long", HELD_OUT, passes=200, is_costly=True),
]

"""Problems with a known optimum, which show whose data a method aims at."""

from functools import cache, partial

import torch
from torch import nn
from torch.nn import functional

from benchmarks.suite.benchmark import HELD_OUT, TUNING, Benchmark, Data, fleet, made_once
from benchmarks.suite.loops import SGD, OwnLoop
from benchmarks.suite.metrics import Metric

COLUMNS, CLASSES = 16, 10
L2 = 0.01


def _linear_sites(sizes, difference, unevenness):
    """Each site has its own weights, and its own scale for each column."""
    shared, sites = torch.randn(COLUMNS, 1), []
    for size in sizes:
        inputs = torch.randn(size, COLUMNS) * (unevenness * torch.randn(COLUMNS)).exp()
        weights = shared + difference * torch.randn(COLUMNS, 1)
        sites.append((inputs, inputs @ weights + 0.25 * torch.randn(size, 1)))
    return Data.of(sites)


@made_once
def one_giant():
    return _linear_sites([20_000, 20, 20, 20, 20], difference=0.3, unevenness=0)


@made_once
def five_laws():
    return _linear_sites([400] * 5, difference=0.5, unevenness=0.25)


@made_once
def skewed_labels():
    centres, sites = 0.6 * torch.randn(CLASSES, COLUMNS), []
    for size, held in [
        (224, [0]),
        (96, [1, 2]),
        (192, [3, 3, 3, 3, 3, 3, 4]),
        (128, [4, 5, 6, 7]),
        (160, range(2, 9)),
        (96, range(CLASSES)),
    ]:
        labels = torch.tensor(held)[torch.randint(len(held), (size,))]
        sites.append((centres[labels] + torch.randn(size, COLUMNS), labels))
    return Data.of(sites)


def _squared_error(weight, bias, examples):
    outputs = functional.linear(examples.inputs.double(), weight, bias)
    return functional.mse_loss(outputs, examples.targets.double())


def _penalised_entropy(weight, bias, examples):
    """What SGD with a weight decay of L2 minimises."""
    outputs = functional.linear(examples.inputs.double(), weight, bias)
    penalty = L2 / 2 * (weight.square().sum() + bias.square().sum())
    return functional.cross_entropy(outputs, examples.targets) + penalty


def _least_squares(examples):
    inputs = functional.pad(examples.inputs.double(), (0, 1), value=1)
    solution = torch.linalg.lstsq(inputs, examples.targets.double()).solution
    return solution[:-1].T, solution[-1]


@torch.enable_grad()
def _lbfgs(examples):
    weight = torch.zeros(CLASSES, COLUMNS, dtype=torch.float64, requires_grad=True)
    bias = torch.zeros(CLASSES, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=500, tolerance_change=1e-14, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        loss = _penalised_entropy(weight, bias, examples)
        loss.backward()
        return loss

    optimizer.step(closure)
    return weight.detach(), bias.detach()


def excess_loss(data, objective, solve):
    """Always on all of the training data, since the optimum is that of no part of it."""
    least = cache(lambda: objective(*solve(data().train), data().train))

    def measure(model, _):
        return objective(model.weight.double(), model.bias.double(), data().train) - least()

    return Metric("excess_loss", "min", ".2e", measure)


PROBLEMS = [
    Benchmark(
        "one-giant",
        "Least squares: a site of 20,000 rows and four of 20, with slightly different laws",
        TUNING,
        excess_loss(one_giant, _squared_error, _least_squares),
        fleet(5, fastest=20_000, spread=1.5, seconds=13),
        one_giant,
        partial(nn.Linear, COLUMNS, 1),
        OwnLoop(SGD, lr=0.02, batch_size=256),
    ),
    Benchmark(
        "five-laws",
        "Least squares: five equal sites with clearly different laws, and speeds 10 times apart",
        HELD_OUT,
        excess_loss(five_laws, _squared_error, _least_squares),
        fleet(5, fastest=400, spread=10, seconds=150),
        five_laws,
        partial(nn.Linear, COLUMNS, 1),
        OwnLoop(SGD, lr=0.01, batch_size=32),
    ),
    Benchmark(
        "long-softmax",
        "Regularised softmax regression: six sites of 1 to 10 classes, in a very long run",
        TUNING,
        excess_loss(skewed_labels, _penalised_entropy, _lbfgs),
        fleet(6, fastest=160, spread=2, seconds=400),
        skewed_labels,
        partial(nn.Linear, COLUMNS, CLASSES),
        OwnLoop(partial(SGD, weight_decay=L2), lr=0.1, batch_size=32),
    ),
]

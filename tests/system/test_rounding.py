"""Rounding leaves no lasting error, whatever the scales within a tensor."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.harness import wait_for
from tests.models import adding, holding
from trisafed.client import Client

ROUNDED = ("--preset", "fedavg", "--set", "wire.upload=float", "--set", "wire.download=float")
DEFAULT = ()
LOSSLESS = ("--set", "wire.upload=lossless", "--set", "wire.download=lossless")


def linear(inputs, outputs):
    torch.manual_seed(0)
    return nn.Linear(inputs, outputs)


def small():
    return linear(32, 4)


def large():
    return linear(64, 2048)


def classifier():
    layer = linear(128, 1)
    nn.init.zeros_(layer.weight)
    return layer


def federate(lab, build, flags, rounds, train):
    """The final model of a run whose client calls `train(model)` for each task."""
    server = lab.server(build, *flags, "--rounds", rounds, state=lab.stem("state").name)
    model = build()
    for task in Client(model=model, **server.access("a")):
        train(model)
        task.submit(examples=1)
    return model


@pytest.mark.parametrize("odd_units", [(1e3, 1e6, 1e-3), (30, 1, 0.1)])
@pytest.mark.parametrize("build", [small, large])
def test_each_output_of_a_regression_is_learnt_whatever_its_unit(lab, build, odd_units):
    outputs, inputs = build().weight.shape
    random = torch.Generator().manual_seed(1)
    units = torch.ones(outputs)
    units[:3] = torch.tensor(odd_units)
    x = torch.randn(512, inputs, generator=random)
    truth = x @ torch.randn(inputs, outputs, generator=random) * units
    y = truth + 0.1 * units * torch.randn(truth.shape, generator=random)

    def train(model):
        model.zero_grad()
        (model(x) - y).square().mean(0).sum().backward()
        for parameter in model.parameters():
            parameter.data -= 0.25 * parameter.grad

    rounded, lossless = (
        ((federate(lab, build, flags, 50, train)(x) - truth) / units).square().mean(0)
        for flags in (DEFAULT, LOSSLESS)
    )
    assert lossless.max() < 0.1**2
    assert (rounded < 1.02 * lossless).all()


def test_logistic_regression_learns_from_columns_in_any_unit(lab):
    random = torch.Generator().manual_seed(1)
    units = 10 ** torch.linspace(-3, 5, 128)
    standard = torch.randn(4096, 128, generator=random)
    odds = standard @ torch.randn(128, 1, generator=random) / 4
    x, y = standard * units, torch.bernoulli(odds.sigmoid(), generator=random)

    def loss(model):
        return nn.functional.binary_cross_entropy_with_logits(model(x), y)

    def train(model):
        model.zero_grad()
        loss(model).backward()
        model.weight.data -= 4 * model.weight.grad / units**2  # as an adaptive optimizer would
        model.bias.data -= 4 * model.bias.grad

    rounded, lossless = (
        loss(federate(lab, classifier, flags, 40, train)).item() for flags in (DEFAULT, LOSSLESS)
    )
    assert lossless < 0.4
    assert rounded == pytest.approx(lossless, rel=1e-3)


def pair():
    """Two tensors of one layer, and so of one group."""
    return nn.Sequential(holding(busy=torch.zeros(8192), settling=torch.zeros(128)))


def test_downloads_grow_as_precise_as_the_most_demanding_tensor_needs_and_no_more(lab):
    server = lab.server(pair, *ROUNDED, "--rounds", 45)
    random, model = torch.Generator().manual_seed(0), pair()
    goal = torch.randn(128, generator=random)
    busy, settling = model.parameters()
    for task in Client(model=model, **server.access("a")):
        busy.data += torch.randn(8192, generator=random)
        if task.round <= 30:
            error = (settling / goal - 1).abs().max().item()
            settling.data += (goal - settling.data) / 2
        task.submit(examples=1)
    assert error < 1e-5  # five bits of mantissa would leave 1e-2
    bits = np.diff([closed["bytes_down"] for closed in server.rounds()]) * 8 / (8192 + 128)
    assert max(bits[1], bits[-1]) < 10 < 20 < bits.max()


def three_tensors():
    return holding(a=torch.zeros(2**18 + 128), b=torch.zeros(256), c=torch.zeros(2**18))


def test_uploads_of_many_pieces_are_read_back_after_a_restart(lab):
    settings = {"schedule.synchronous": False, "schedule.buffer": 2}
    server = lab.server(
        three_tensors, *ROUNDED, "--rounds", 1, "--min-clients", 2, settings=settings
    )
    # Powers of two are exact, and the pieces get lengths of their own.
    change = {
        name: 2.0 ** torch.randint(-4 * number, 1, tensor.shape)
        for number, (name, tensor) in enumerate(three_tensors().state_dict().items())
    }
    restarted = lab.folder / "restarted"

    def prompt(task, model):
        for name, parameter in model.named_parameters():
            parameter.data += 2 * change[name]
        task.submit(examples=1)
        print("submitted")

    def late(task, model):
        wait_for(restarted.exists)
        adding(0)(task, model)

    first = server.client("a", three_tensors, prompt)
    second = server.client("b", three_tensors, late)
    wait_for(lambda: first.out)
    first.kill()
    assert server.restart().address
    restarted.touch()
    final = second.result()
    assert all(torch.equal(final[name], change[name]) for name in change)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_the_refusal_names_the_tensor_that_is_not_finite(lab, fault):
    server = lab.server(three_tensors, *ROUNDED, "--rounds", 1)

    def work(task, model):
        model.b.data[7] = fault
        task.submit(examples=1)

    server.client("a", three_tensors, work)
    server.wait_for_log("tensor 'b' holds NaN or infinity")

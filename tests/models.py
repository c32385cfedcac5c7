"""Small models with known weights, and the simplest things to do to them."""

import torch
from torch import nn


def holding(**tensors):
    model = nn.Module()
    for name, tensor in tensors.items():
        model.register_parameter(name, nn.Parameter(tensor))
    return model


def three():
    return holding(w=torch.tensor([1.0, 2.0, 3.0]))


def layered():
    """`early` is shallow and `late` is deep. `late` takes two pieces."""
    return holding(early=torch.zeros(1024), late=torch.zeros(400_000))


def shift(model, by):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.as_tensor(by, dtype=parameter.dtype)


def adding(by, examples=1, metrics=None):
    """Work for `Server.client`."""

    def work(task, model):
        shift(model, by)
        task.submit(examples=examples, metrics=metrics)

    return work

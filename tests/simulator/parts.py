"""A problem that takes milliseconds, for the simulator's workers to import."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from trisafed.common.data.examples import Examples


def blobs():
    generator = torch.Generator().manual_seed(0)
    targets = torch.arange(1200) % 4
    centres = 1.5 * torch.randn(4, 8, generator=generator)
    return Examples(centres[targets] + torch.randn(1200, 8, generator=generator), targets)


def plain_blobs():
    return TensorDataset(*blobs()[:])


def net():
    return nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.1), nn.ReLU(), nn.Linear(32, 4))


def diverging_loop(model, data, task):
    next(model.parameters()).data.fill_(float("nan"))


def skipping_loop(model, data, task):
    task.skip()

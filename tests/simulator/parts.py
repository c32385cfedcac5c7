"""A problem that takes milliseconds, for the simulator's workers to import."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from trisafed.common.data.examples import Examples
from trisafed.simulator import Machines

ALONE = Machines(workers=1)
SMALL = """
data = "tests.simulator.parts:blobs"
model = "tests.simulator.parts:net"
devices = 12
seconds = 6
target = 0.9
score_every = 0.5
partition = { kind = "dirichlet", examples = [20, 80] }
growth = { start = 0.5, gains = [[0.05, 0.2]], every = 1 }
speed = { examples_per_second = 300, spread = 10, jitter = 2 }
dropouts = { online = 3, offline = 1 }
settings = { schedule.concurrency = 6, train.lr = 0.5 }
"""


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

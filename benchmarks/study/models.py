"""A model with several deep layers to choose among. The demo's CNN has only one."""

from torch import nn


def deep_mlp():
    hidden = [
        part for _ in range(3) for part in (nn.Linear(128, 128), nn.LayerNorm(128), nn.ReLU())
    ]
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), *hidden, nn.Linear(128, 10))

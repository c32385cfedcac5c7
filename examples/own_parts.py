"""A selector, a weighting and a server optimizer of your own. own_parts.toml names them.

    python table.py

    trisafed server --model table --config own_parts.toml --min-clients 3 --rounds 20 &
    trisafed invite north
    trisafed invite south
    trisafed invite island
    trisafed client --invite north.invite --model table --data north.csv --label renews &
    trisafed client --invite south.invite --model table --data south.csv --label renews &
    trisafed client --invite island.invite --model table --data island.csv --label renews
    trisafed export trisafed-state own.safetensors

docs/extending.md says what each part is given.
"""

import math

import torch


def enough_data(pool):
    """Whoever has waited longest goes first. A site with under 50 examples does not train."""
    able = [client for client in pool.idle if (client.examples or 0) >= 50]
    return sorted(able, key=lambda client: client.waited, reverse=True)


def square_root(update, settings):
    """A large site counts for more, but not in proportion. A late update counts for less."""
    return math.sqrt(update.examples) / (1 + update.staleness)


class Clipped(torch.optim.Optimizer):
    """Follows the clients, but moves no value by more than `limit` in a round."""

    def __init__(self, parameters, lr=1.0, limit=0.1):
        super().__init__(parameters, {"lr": lr, "limit": limit})

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:  # None if no client sent this layer
                    parameter -= (group["lr"] * parameter.grad).clamp(
                        -group["limit"], group["limit"]
                    )

"""The sites' training loops. Each is either cut at the round's deadline, or one plain pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from trisafed.client import trainer
from trisafed.common.supervised import standard_loss

SGD = torch.optim.SGD
MOMENTUM = partial(torch.optim.SGD, momentum=0.9)
# Fused, since the steps of models this small cost mostly Python.
ADAM = partial(torch.optim.Adam, fused=True)
ADAMW = partial(torch.optim.AdamW, fused=True)


class Shuffled:
    """Like a shuffling DataLoader, at a fraction of its cost."""

    def __init__(self, examples, batch_size):
        self._examples, self._batch_size = examples, batch_size

    def __len__(self):
        return math.ceil(len(self._examples) / self._batch_size)

    def __iter__(self):
        for rows in torch.randperm(len(self._examples)).split(self._batch_size):
            yield self._examples.inputs[rows], self._examples.targets[rows]


@dataclass(frozen=True)
class OwnLoop:
    """A user's loop, which takes no training values from the server."""

    optimizer: Callable
    lr: float
    batch_size: int
    loss: Callable = standard_loss

    is_stock = False

    @property
    def settings(self):
        return {"train.lr": self.lr, "train.batch_size": self.batch_size}

    def loop(self, is_cut):
        """For one run on one worker. Each site keeps its optimizer, as a real one does."""
        optimizers = {}

        def train(model, examples, task):
            site = examples.inputs[:8].numpy().tobytes()
            if site not in optimizers:
                optimizers[site] = self._optimizer(model)
            loader = Shuffled(examples, self.batch_size)
            return self._fit(model, task.batches(loader) if is_cut else loader, optimizers[site])

        return train

    def pretrain(self, model, examples, passes):
        loader = Shuffled(examples, self.batch_size)
        self._fit(model, (batch for _ in range(passes) for batch in loader), self._optimizer(model))
        model.zero_grad()
        return model

    def _optimizer(self, model):
        return self.optimizer([p for p in model.parameters() if p.requires_grad], lr=self.lr)

    def _fit(self, model, batches, optimizer):
        total, seen = 0.0, 0
        for inputs, targets in batches:
            model.zero_grad()
            loss = self.loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            total, seen = total + loss.item() * len(targets), seen + len(targets)
        return {"loss": total / seen} if seen else {}


@dataclass(frozen=True)
class BuiltIn:
    """The built-in trainer. Without `lr`, each preset trains with its own stock values."""

    lr: float | None = None
    batch_size: int = 32

    @property
    def is_stock(self):
        return self.lr is None

    @property
    def settings(self):
        return {} if self.is_stock else {"train.lr": self.lr, "train.batch_size": self.batch_size}

    def loop(self, is_cut):
        def plain(model, examples, task):
            return OwnLoop(SGD, task.lr, task.batch_size).loop(is_cut=False)(model, examples, task)

        return trainer.train if is_cut else plain

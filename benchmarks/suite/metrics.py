"""How a model is scored."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from trisafed.common.supervised import standard_loss


@dataclass(frozen=True)
class Metric:
    name: str
    goal: str  # "max" or "min"
    digits: str
    measure: Callable  # of a model and the test examples

    @property
    def sign(self):
        return 1 if self.goal == "max" else -1

    @torch.no_grad()
    def evaluate(self, model, examples):
        return len(examples), {self.name: float(self.measure(model, examples))}


def _accuracy(model, examples):
    outputs = model(examples.inputs)
    guesses = outputs[:, 0] > 0 if outputs.shape[1] == 1 else outputs.argmax(1)
    return 100 * (guesses == examples.targets).float().mean()


def _loss(model, examples):
    return standard_loss(model(examples.inputs), examples.targets)


def _worst_r2(model, examples):
    errors = (model(examples.inputs) - examples.targets).square().mean(0)
    return (1 - errors / examples.targets.var(0)).min()


def _auc(model, examples):
    """The chance that a positive outranks a negative, where a tie counts half."""
    scores, is_positive = model(examples.inputs).diff()[:, 0], examples.targets == 1
    if not scores.isfinite().all():
        return torch.nan
    return ((scores[is_positive, None] - scores[~is_positive]).sign().mean() + 1) / 2


def _dice(model, examples):
    """The mean over images, so that a site of faint shapes cannot hide behind the others."""
    found, true = (model(examples.inputs) > 0).flatten(1), examples.targets.flatten(1)
    return (2 * (found * true).sum(1) / (found.sum(1) + true.sum(1))).mean()


ACCURACY = Metric("accuracy", "max", ".1f", _accuracy)
LOSS = Metric("loss", "min", ".3f", _loss)
RMSE = Metric("rmse", "min", ".0f", lambda model, examples: _loss(model, examples).sqrt())
WORST_R2 = Metric("worst_r2", "max", ".4f", _worst_r2)
AUC = Metric("auc", "max", ".3f", _auc)
DICE = Metric("dice", "max", ".3f", _dice)

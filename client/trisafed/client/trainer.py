"""The built-in supervised trainer: plain SGD with the server's settings."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import Dataset

from trisafed.client.task import Task
from trisafed.common.supervised import Loss, batches, predict, size_of, standard_loss


def train(
    model: nn.Module,
    dataset: Dataset[Any],
    task: Task,
    loss: Loss = standard_loss,
    cancelled: Callable[[], bool] = bool,
) -> dict[str, float]:
    """Returns the metrics to submit."""
    count = size_of(dataset)
    model.train()
    if min(count, task.batch_size) == 1:
        for module in model.modules():
            if isinstance(module, _BatchNorm):
                module.eval()  # one example has no variance
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # A model that knows its targets' scale can take the same learning rate at any scale.
    unit = float(getattr(model, "target_scale", 1)) ** 2 if loss is standard_loss else 1
    total, seen = torch.zeros(()), 0
    for _ in range(task.epochs):
        for inputs, targets in batches(model, dataset, torch.randperm(count), task.batch_size):
            if cancelled():
                return {}
            outputs = predict(model, inputs)
            if not targets.is_floating_point() and loss is standard_loss:
                outputs = task.with_prior(outputs)
            error = loss(outputs, targets)
            model.zero_grad()
            (error / unit + task.proximal()).backward()
            with torch.no_grad():
                for parameter in parameters:
                    if parameter.grad is not None:
                        parameter.sub_(parameter.grad, alpha=task.lr)
            total, seen = total + error.detach() * len(targets), seen + len(targets)
    return {"loss": total.item() / seen} if seen else {}

"""The built-in supervised trainer: plain SGD with the server's settings."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import Dataset

from trisafed.client.replay import Replayed
from trisafed.client.streams import Stream
from trisafed.client.task import Task
from trisafed.common.data.examples import Examples
from trisafed.common.supervised import (
    Loss,
    batches,
    classes_in,
    fed_to,
    predict,
    require_known_classes,
    size_of,
    split,
    standard_loss,
)


def train(
    model: nn.Module,
    dataset: Dataset[Any],
    task: Task,
    loss: Loss = standard_loss,
    cancelled: Callable[[], bool] = bool,
) -> dict[str, float]:
    """Returns the metrics to submit."""
    model.train()
    task.inertia.stop_counting_gradients()  # it steps by hand, with no momentum
    if min(size_of(dataset), task.batch_size) == 1:
        for module in model.modules():
            if isinstance(module, _BatchNorm):
                module.eval()  # one example has no variance
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # A model that knows its targets' scale can take the same learning rate at any scale.
    unit = float(getattr(model, "target_scale", 1)) ** 2 if loss is standard_loss else 1
    examples = dataset if isinstance(dataset, Examples) else None
    replays = examples is not None and loss is standard_loss and _can_replay(model)

    def step(inputs: Tensor, targets: Tensor) -> Tensor:
        outputs = predict(model, inputs)
        if not targets.is_floating_point() and loss is standard_loss:
            if examples and replays and not torch.cuda.is_current_stream_capturing():
                # A replay checks nothing.
                require_known_classes(examples.targets, classes_in(outputs, targets))
            outputs = task.with_prior(outputs)
        error = loss(outputs, targets)
        for own in parameters:
            own.grad = None
        (error / unit + task.proximal()).backward()
        with torch.no_grad():
            moved: list[Tensor] = [own for own in parameters if own.grad is not None]
            gradients = [own.grad for own in parameters if own.grad is not None]
            torch._foreach_add_(moved, gradients, alpha=-task.lr)
        return error.detach()

    take_step = Replayed(step) if replays else step
    total, seen = torch.zeros(()), 0
    for inputs, targets in fed_to(model, _batches_of(dataset, task)):
        if cancelled():
            return {}
        total, seen = total + take_step(inputs, targets) * len(targets), seen + len(targets)
    return {"loss": total.item() / seen} if seen else {}


def _batches_of(dataset: Dataset[Any], task: Task) -> Iterator[Any]:
    count = size_of(dataset)
    if isinstance(dataset, Stream):
        most = task.epochs * math.ceil(count / task.batch_size)  # it may have no end
        return islice(task.batches(dataset.loader(task.batch_size)), most)
    device = dataset.inputs.device if isinstance(dataset, Examples) else "cpu"
    orders = (torch.randperm(count).to(device) for _ in range(task.epochs))
    groups = (group for order in orders for group in split(order, task.batch_size))
    return batches(dataset, task.meter.limit(groups))


def _can_replay(model: nn.Module) -> bool:
    """`is_static` is a model's promise that Python does the same for every batch of a shape."""
    return getattr(model, "is_static", False) and next(model.parameters()).is_cuda

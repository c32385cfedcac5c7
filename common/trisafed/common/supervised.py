"""The loss and the metrics of the built-in trainer and scorer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset, default_collate

from trisafed.common.data.examples import NO_LABEL, Examples
from trisafed.common.errors import TrisaFedError

# Scores a model: the number of examples used, and the metrics.
Evaluate: TypeAlias = Callable[[Any], tuple[int, Mapping[str, float]]]
Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]

_SCORING_BATCH = 128


def size_of(dataset: Dataset[Any]) -> int:
    return len(cast(Sized, dataset))


def split(order: Tensor, size: int) -> list[Tensor]:
    """The indices of each batch."""
    groups = list(order.split(size)) if len(order) else []
    if size > 1 and len(groups) > 1 and len(groups[-1]) == 1:
        groups[-2:] = [torch.cat(groups[-2:])]  # BatchNorm cannot train on one example
    return groups


def batches(dataset: Dataset[Any], groups: Iterable[Tensor]) -> Iterator[Any]:
    for indices in groups:
        if isinstance(dataset, Examples):
            yield dataset[indices]
        else:
            yield default_collate([dataset[index] for index in indices.tolist()])


def fed_to(model: nn.Module, batches: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    """Inputs and targets, on the model's device and in its precision."""
    parameter = next(model.parameters())
    for batch in batches:
        if not (len(batch) == 2 and all(isinstance(part, Tensor) for part in batch)):
            raise TrisaFedError(
                "each example must be an (input, target) pair of tensors or numbers"
            )
        inputs, targets = batch
        dtype = parameter.dtype if inputs.is_floating_point() else None
        yield inputs.to(parameter.device, dtype), targets.to(parameter.device)


def predict(model: nn.Module, inputs: Tensor) -> Tensor:
    try:
        outputs = model(inputs)
    except RuntimeError as error:
        shape = list(inputs.shape[1:])
        raise TrisaFedError(f"the model cannot take inputs of shape {shape}: {error}") from error
    return cast(Tensor, getattr(outputs, "logits", outputs))


def classes_in(outputs: Tensor, targets: Tensor) -> int:
    if outputs.numel() == targets.numel():
        return 2
    if outputs.dim() < 2 or outputs[:, 0].numel() != targets.numel():
        raise TrisaFedError(
            f"the labels have shape {list(targets.shape[1:])}, but the model puts out"
            f" {list(outputs.shape[1:])}; its classes must lie along the first of those dimensions"
        )
    return outputs.shape[1]


def is_labelled(targets: Tensor) -> Tensor:
    if targets.is_floating_point() or not targets.is_signed():
        return torch.ones_like(targets, dtype=torch.bool)
    return targets != NO_LABEL


def require_known_classes(targets: Tensor, classes: int) -> None:
    if targets.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    labels = targets[is_labelled(targets)]
    if labels.numel() and (labels.min() < 0 or labels.max() >= classes):
        raise TrisaFedError(
            f"the labels run from {int(labels.min())} to {int(labels.max())}, but the model tells"
            f" {classes} classes apart; if they are amounts, make them floats, and if one stands"
            f" for no label, make it {NO_LABEL}"
        )


def standard_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Squared error for float targets, and cross-entropy for class numbers."""
    outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    same_size = outputs.numel() == targets.numel()
    if targets.is_floating_point():
        if not same_size:
            raise TrisaFedError(
                f"the targets are floats of shape {list(targets.shape[1:])}, but the model puts out"
                f" {list(outputs.shape[1:])}; if they are classes, make them integers"
            )
        return functional.mse_loss(outputs.reshape(targets.shape), targets.to(outputs.dtype))
    require_known_classes(targets, classes_in(outputs, targets))
    labelled = is_labelled(targets)
    if same_size:
        logits, answers = outputs.reshape(targets.shape), (targets * labelled).to(outputs.dtype)
        total = functional.binary_cross_entropy_with_logits(
            logits, answers, labelled.to(outputs.dtype), reduction="sum"
        )
    else:
        labels = targets.long().view_as(outputs[:, 0])
        total = functional.cross_entropy(outputs, labels, ignore_index=NO_LABEL, reduction="sum")
    return total / labelled.sum().clamp(min=1)  # torch's own mean of no labels is NaN


def _metrics(outputs: Tensor, targets: Tensor, loss: Loss) -> dict[str, Tensor]:
    metrics = {"loss": loss(outputs, targets)}
    same_size = outputs.numel() == targets.numel()
    if not targets.is_floating_point():
        guesses = outputs > 0 if same_size else outputs.argmax(1)
        are_right = guesses.reshape(targets.shape) == targets
        metrics["accuracy"] = are_right[is_labelled(targets)].float().mean()
    elif same_size:
        metrics["mae"] = (outputs.reshape(targets.shape) - targets).abs().mean()
    return metrics


@torch.no_grad()
def score(
    model: nn.Module, dataset: Dataset[Any], loss: Loss = standard_loss
) -> tuple[int, dict[str, float]]:
    """The number of examples that have a label, and each metric's mean over the labels."""
    model.eval()
    groups = split(torch.arange(size_of(dataset)), _SCORING_BATCH)
    totals: dict[str, float] = {}
    examples = labels = 0
    for inputs, targets in fed_to(model, batches(dataset, groups)):
        labelled = is_labelled(targets).reshape(len(targets), -1)
        if count := int(labelled.sum()):
            examples, labels = examples + int(labelled.any(1).sum()), labels + count
            for key, value in _metrics(predict(model, inputs), targets, loss).items():
                totals[key] = totals.get(key, 0) + value.item() * count
    return examples, {key: total / labels for key, total in totals.items()}

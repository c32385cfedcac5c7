"""Examples in memory, and what can be asked of any dataset."""

from collections.abc import Sequence, Sized
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from trisafed.common.constants import GOLDEN_RATIO
from trisafed.common.errors import TrisaFedError

EVERYTHING = slice(None)
NO_LABEL = -100  # as in torch's cross-entropy


class Examples(Dataset[tuple[Tensor, Tensor]]):
    """Inputs and targets. A slice or a tensor of indices gives a whole batch at once.

    `identities` identify the examples of a source that can grow in the middle, as a folder does.
    """

    def __init__(self, inputs: Tensor, targets: Tensor, identities: Tensor | None = None) -> None:
        if len(inputs) != len(targets):
            raise TrisaFedError(f"there are {len(inputs)} inputs but {len(targets)} targets")
        self.inputs = inputs
        self.identities = identities
        self.targets = targets.float() if targets.is_floating_point() else targets.long()

    @property
    def are_classified_images(self) -> bool:
        return self.inputs.dim() == 4 and not self.targets.is_floating_point()

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int | slice | Tensor) -> tuple[Tensor, Tensor]:
        return as_floats(self.inputs, index), self.targets[index]


def as_floats(inputs: Tensor, index: int | slice | Tensor = EVERYTHING) -> Tensor:
    # Images stay bytes until they are used, which takes a quarter of the memory.
    is_image = inputs.dtype == torch.uint8 and inputs.dim() == 4
    return inputs[index] / 255 if is_image else inputs[index].float()


def no_examples() -> Examples:
    return Examples(torch.empty(0), torch.empty(0, dtype=torch.int64))


def targets_of(dataset: Dataset[Any]) -> Tensor | Sequence[Any] | None:
    """The targets that a dataset shows without being read, if any."""
    if isinstance(dataset, TensorDataset):
        return dataset.tensors[1] if len(dataset.tensors) > 1 else None
    if isinstance(dataset, Subset):
        whole = targets_of(dataset.dataset)
        if isinstance(whole, Tensor):
            return whole[torch.as_tensor(dataset.indices, dtype=torch.int64)]
        return None if whole is None else [whole[index] for index in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        parts = [part for part in map(targets_of, dataset.datasets) if part is not None]
        if len(parts) < len(dataset.datasets):
            return None
        if len(tensors := [part for part in parts if isinstance(part, Tensor)]) == len(parts):
            return torch.cat(tensors)
        return [t for part in parts for t in (part.tolist() if isinstance(part, Tensor) else part)]
    found = getattr(dataset, "targets", getattr(dataset, "labels", None))
    if found is None or isinstance(found, Tensor | Sequence):
        return found
    return found.tolist() if hasattr(found, "tolist") else None


def hold_out(dataset: Dataset[Any], share: float) -> tuple[Dataset[Any], Dataset[Any]]:
    """Split into (train, held). An example keeps its side as data grows, and the first trains."""
    if not 0 <= share < 1:
        raise TrisaFedError(f"the held-out share must be at least 0 and below 1, not {share}")
    identities = dataset.identities if isinstance(dataset, Examples) else None
    identities = torch.arange(len(cast(Sized, dataset))) if identities is None else identities
    # Multiples of the golden ratio spread evenly and have no period, so neither sorted nor
    # alternating labels bias the split.
    held = (identities.double() * GOLDEN_RATIO).frac() > 1 - share
    held[:1] = False
    train = select(dataset, (~held).nonzero().flatten()) if held.any() else dataset
    return train, select(dataset, held.nonzero().flatten())


def select(dataset: Dataset[Any], indices: Tensor) -> Dataset[Any]:
    if isinstance(dataset, Examples):
        return Examples(dataset.inputs[indices], dataset.targets[indices])
    return Subset(dataset, indices.tolist())

"""How a model's tensors lie in flat groups. Server and clients agree on this once."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

Array: TypeAlias = NDArray[Any]

BLOCK = 128  # values that share a scale when rounded
PIECE_BYTES = 2**20  # the unit of transfer and of arithmetic: it fits a core's cache
_WRAPPERS = {"module", "_module", "_orig_mod"}  # DDP, Opacus, torch.compile


class Role(StrEnum):
    TRAINED = "trained"
    STATISTIC = "statistic"
    COUNTER = "counter"
    FROZEN = "frozen"
    LOCAL = "local"

    @property
    def is_constant(self) -> bool:
        """Whether the server never changes such a tensor, and so keeps it as raw bytes."""
        return self in (Role.FROZEN, Role.LOCAL)


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: str
    role: Role
    aliases: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    @property
    def layer(self) -> str:
        """The module that holds it, or its own name if the model does."""
        return self.name.rpartition(".")[0] or self.name

    @property
    def values(self) -> int:
        """How many real numbers it holds."""
        return math.prod(self.shape) * (2 if self.dtype.startswith("complex") else 1)


@dataclass(frozen=True)
class Slot:
    tensor: TensorSpec
    offset: int
    is_head: bool = False  # the model's last matrix, whose rows are in the units of its outputs


@dataclass(frozen=True)
class Group:
    role: Role
    dtype: str
    size: int
    deep: bool
    roundable: bool
    slots: tuple[Slot, ...]

    def zeros(self) -> Array:
        return np.zeros(self.size, self.dtype)

    def pieces(self) -> Iterator[slice]:
        step = PIECE_BYTES // np.dtype(self.dtype).itemsize
        for start in range(0, self.size, step):
            yield slice(start, min(start + step, self.size))

    def name_at(self, position: int) -> str:
        return next(slot.tensor.name for slot in reversed(self.slots) if slot.offset <= position)


Layout: TypeAlias = tuple[Group, ...]
LAYOUT: TypeAdapter[Layout] = TypeAdapter(Layout)


def specs_of(layout: Layout) -> list[TensorSpec]:
    return [slot.tensor for group in layout for slot in group.slots]


@lru_cache(maxsize=2**16)
def plain_name(name: str) -> str:
    """The name without what wrappers add to it."""
    *path, leaf = name.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), leaf])


def first_difference(
    ours: Iterable[TensorSpec], theirs: Sequence[TensorSpec], we: str, they: str
) -> str | None:
    """Why `theirs` cannot take part in a run of `ours`, if it cannot."""
    unmatched = {plain_name(spec.name): spec for spec in ours}
    for other in theirs:
        own = unmatched.pop(plain_name(other.name), None)
        if own is None:
            shared = {plain_name(spec.name) for spec in theirs}
            only_ours = [spec.name for name, spec in unmatched.items() if name not in shared]
            instead = f", which has '{only_ours[0]}'" if only_ours else ""
            return f"tensor '{other.name}' is in {they} but not in {we}{instead}"
        if own.role is Role.LOCAL:
            continue
        if (own.shape, own.dtype) != (other.shape, other.dtype):
            return (
                f"tensor '{other.name}' is {other.dtype} {list(other.shape)} in {they}"
                f" but {own.dtype} {list(own.shape)} in {we}"
            )
        if set(map(plain_name, own.aliases)) != set(map(plain_name, other.aliases)):
            return f"tensor '{other.name}' is tied to other tensors in {they} than in {we}"
        # Freezing more is harmless. Training more would be work thrown away.
        if own.role is not other.role and (own.role, other.role) != (Role.TRAINED, Role.FROZEN):
            return f"tensor '{other.name}' is {other.role} in {they} but {own.role} in {we}"
    for own in unmatched.values():
        return f"tensor '{own.name}' is in {we} but not in {they}"
    return None


def frozen_stamp(index: int, pieces: Iterable[Array]) -> bytes:
    digest = hashlib.sha256(str(index).encode())
    for piece in pieces:
        digest.update(piece.data)
    return digest.digest()

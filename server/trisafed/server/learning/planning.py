"""Laying a model's tensors out in groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

from torch import Tensor

from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import BLOCK, Array, Group, Layout, Role, Slot, TensorSpec
from trisafed.common.settings import Layers
from trisafed.common.tensors import read_group, slot_length, tensors_by_group
from trisafed.server.rules.layers import deep_tensors, matching

# A buffer or frozen tensor this large gets its own group, so as to travel only if it differs.
_ALONE_FROM = 2**14
_MOST_BUNDLES = 32
_RAW_ALIGNMENT = 16  # the widest dtype


@dataclass(frozen=True)
class _Kind:
    role: Role
    dtype: str
    deep: bool
    roundable: bool
    alone: str


def plan_layout(specs: Sequence[TensorSpec], settings: Layers) -> Layout:
    local = matching(specs, settings.local, "layers.local")
    specs = [replace(spec, role=Role.LOCAL) if spec.name in local else spec for spec in specs]
    if not any(spec.role is Role.TRAINED and spec.values for spec in specs):
        raise TrisaFedError("the model has no parameter to train: all are frozen or local")
    deep = deep_tensors(specs, settings)
    bundles = _bundle([spec for spec in specs if spec.name in deep])
    kinds: dict[_Kind, list[TensorSpec]] = {}
    for spec in specs:
        trained = spec.role is Role.TRAINED
        roundable = trained and spec.values >= BLOCK
        alone = spec.name if not trained and spec.values >= _ALONE_FROM else ""
        if roundable and settings.choose == "change":
            alone = bundles.get(spec.name, "")
        kind = _Kind(spec.role, _storage_dtype(spec), spec.name in deep, roundable, alone)
        kinds.setdefault(kind, []).append(spec)
    matrices = (
        spec for spec in reversed(specs) if len(spec.shape) > 1 and spec.role is Role.TRAINED
    )
    head = next(matrices, None)
    return tuple(_pack(kind, members, head) for kind, members in kinds.items())


def _bundle(deep: Sequence[TensorSpec]) -> dict[str, str]:
    """For each deep tensor, the first layer of those that it travels with."""
    least = sum(spec.values for spec in deep) / _MOST_BUNDLES
    bundles, first, size = {}, "", least
    for layer, specs in groupby(deep, lambda spec: spec.layer):
        if size >= least:
            first, size = layer, 0
        for spec in specs:
            bundles[spec.name], size = first, size + spec.values
    return bundles


def _storage_dtype(spec: TensorSpec) -> str:
    if spec.role.is_constant:
        return "uint8"
    if spec.role is Role.COUNTER:
        return spec.dtype
    return "float64" if spec.dtype in ("float64", "complex128") else "float32"


def _pack(kind: _Kind, specs: Sequence[TensorSpec], head: TensorSpec | None) -> Group:
    if kind.roundable:
        unit = BLOCK  # a block never spans two tensors, whose scales may be far apart
    elif kind.role.is_constant:
        unit = _RAW_ALIGNMENT
    else:
        unit = 2 if any(spec.dtype.startswith("complex") for spec in specs) else 1
    *offsets, size = accumulate((-(-slot_length(spec) // unit) * unit for spec in specs), initial=0)
    slots = tuple(Slot(spec, at, spec is head) for spec, at in zip(specs, offsets, strict=True))
    return Group(kind.role, kind.dtype, size, kind.deep, kind.roundable, slots)


def read_weights(layout: Layout, state: Mapping[str, Tensor]) -> list[Array]:
    return list(map(read_group, layout, tensors_by_group(layout, state)))

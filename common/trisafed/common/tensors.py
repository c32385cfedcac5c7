"""Moving values between a module's tensors and a layout's flat arrays."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import Array, Group, Layout, Role, Slot, TensorSpec, plain_name


def describe(model: nn.Module) -> list[TensorSpec]:
    """The model's tensors in order, tied ones once."""
    specs: dict[object, TensorSpec] = {}
    plain_names: dict[str, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        _require_ordinary(name, tensor)
        if (twin := plain_names.setdefault(plain_name(name), name)) != name:
            raise TrisaFedError(f"'{name}' looks like a wrapped '{twin}'; rename one of the two")
        memory = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        key = memory if tensor.numel() else name
        if key in specs:
            specs[key] = replace(specs[key], aliases=(*specs[key].aliases, name))
        else:
            specs[key] = TensorSpec(name, tuple(tensor.shape), dtype_name(tensor), _role(tensor))
    return list(specs.values())


def _require_ordinary(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TrisaFedError(f"'{name}' in the model's state_dict is not a tensor")
    if nn.parameter.is_lazy(tensor):
        raise TrisaFedError(f"'{name}' has no shape yet; run one batch through the model first")
    if hasattr(tensor, "device_mesh"):  # a DTensor, whose module takes a second to import
        raise TrisaFedError(f"'{name}' is sharded, as by FSDP; a client needs the whole model")
    if tensor.is_meta or tensor.is_quantized or tensor.layout is not torch.strided:
        raise TrisaFedError(f"'{name}' is a meta, quantized or sparse tensor, which cannot travel")


def _role(tensor: Tensor) -> Role:
    if isinstance(tensor, nn.Parameter):
        return Role.TRAINED if tensor.requires_grad else Role.FROZEN
    return Role.STATISTIC if tensor.is_floating_point() or tensor.is_complex() else Role.COUNTER


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def slot_length(spec: TensorSpec) -> int:
    """How many elements of its group a tensor takes."""
    if spec.role.is_constant:
        return torch.Size(spec.shape).numel() * torch_dtype(spec.dtype).itemsize
    return spec.values


def tensors_by_group(layout: Layout, state: Mapping[str, Tensor]) -> list[list[Tensor]]:
    """For each slot of the layout, the tensor of `state` that belongs in it."""
    plain = {plain_name(name): tensor for name, tensor in state.items()}
    for group in layout:
        for slot in group.slots:
            if plain_name(slot.tensor.name) not in plain:
                raise TrisaFedError(
                    f"'{slot.tensor.name}' has vanished from the model; if layers were fused,"
                    " pruned or replaced, do that to a copy, or when you build the model"
                )
    return [[plain[plain_name(slot.tensor.name)] for slot in group.slots] for group in layout]


def require_writable(group: Group, tensors: Sequence[Tensor]) -> None:
    if torch.is_inference_mode_enabled():
        return
    for slot, tensor in zip(group.slots, tensors, strict=True):
        if tensor.is_inference():
            raise TrisaFedError(
                f"'{slot.tensor.name}' was made under torch.inference_mode(), so it can neither"
                " take new values nor train; use torch.no_grad() there"
            )


def _flatten(tensor: Tensor, group: Group) -> Array:
    """The tensor as its group stores it. This is a view where possible."""
    if tensor.dtype is torch_dtype(group.dtype):
        return tensor.numpy(force=True).reshape(-1)
    tensor = tensor.detach().cpu()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    flat = tensor.contiguous().view(-1)
    if group.role.is_constant:
        return flat.view(torch.uint8).numpy()
    return flat.to(torch_dtype(group.dtype)).numpy()


def read_pieces(group: Group, tensors: Sequence[Tensor]) -> Iterator[tuple[slice, Array]]:
    """The group's content piece by piece, in one scratch array that each piece overwrites."""
    sources = (
        (slot.offset, _flatten(tensor, group))
        for slot, tensor in zip(group.slots, tensors, strict=True)
        if slot.tensor.values
    )
    offset, source = 0, np.empty(0, group.dtype)
    scratch = np.empty(next(group.pieces(), slice(0)).stop, group.dtype)
    for piece in group.pieces():
        out = scratch[: piece.stop - piece.start]
        filled = 0
        while filled < len(out):
            position = piece.start + filled
            if position >= offset + len(source):
                offset, source = next(sources, (group.size, source))
            if position < offset:
                count = min(offset - position, len(out) - filled)
                out[filled : filled + count] = 0
            else:
                values = source[position - offset :][: len(out) - filled]
                count = len(values)
                out[filled : filled + count] = values
            filled += count
        yield piece, out


def read_group(group: Group, tensors: Sequence[Tensor]) -> Array:
    array = group.zeros()
    for piece, values in read_pieces(group, tensors):
        array[piece] = values
    return array


def shaped_view(array: Array, slot: Slot) -> Tensor:
    """A slot of a group's array in its tensor's shape. Narrow floats stay widened."""
    spec = slot.tensor
    if not spec.values:
        return torch.empty(spec.shape, dtype=torch_dtype(spec.dtype))
    flat = torch.from_numpy(array[slot.offset : slot.offset + slot_length(spec)])
    if spec.role.is_constant:
        flat = flat.view(torch_dtype(spec.dtype))
    elif spec.dtype.startswith("complex"):
        flat = torch.view_as_complex(flat.view(-1, 2))
    return flat.view(spec.shape)


def write_group(group: Group, array: Array, tensors: Sequence[Tensor]) -> None:
    """Load in place, so that an optimizer built earlier still trains these tensors."""
    require_writable(group, tensors)
    dtype = torch_dtype(group.dtype)
    for slot, tensor in zip(group.slots, tensors, strict=True):
        if tensor.is_cpu and tensor.dtype is dtype:
            # numpy copies on one thread. torch's threads would go on spinning afterwards.
            target = tensor.numpy(force=True)
            target[...] = array[slot.offset : slot.offset + target.size].reshape(target.shape)
        else:
            tensor.detach().copy_(shaped_view(array, slot))


def to_state_dict(layout: Layout, weights: Sequence[Array]) -> dict[str, Tensor]:
    """Every name of the model, each with a tensor of its own."""
    return {
        name: shaped_view(array, slot).to(torch_dtype(slot.tensor.dtype), copy=True)
        for group, array in zip(layout, weights, strict=True)
        for slot in group.slots
        for name in slot.tensor.names
    }

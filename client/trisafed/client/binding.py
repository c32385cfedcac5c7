"""The user's model, seen as the groups of a layout."""

import threading
from collections.abc import Iterator
from operator import is_

import torch
from torch import Tensor, nn

from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import Array, Group, Layout, Role, frozen_stamp, plain_name
from trisafed.common.tensors import (
    read_pieces,
    require_writable,
    shaped_view,
    tensors_by_group,
    write_group,
)

_SMALL_TENSOR = 2**14  # torch copies these on one thread
_MOST_STAGED = 2**22


class _Stage:
    """For a group of small tensors, where a Python step for each would cost more than its copy."""

    def __init__(self, group: Group) -> None:
        self._group, self._array = group, group.zeros()
        self._views = [shaped_view(self._array, slot) for slot in group.slots]
        self._lock = threading.Lock()  # gRPC's thread may still be reading for a failed upload

    @torch.no_grad()
    def read(self, tensors: list[Tensor]) -> Array:
        with self._lock:
            torch._foreach_copy_(self._views, tensors)
            return self._array.copy()

    @torch.no_grad()
    def write(self, array: Array, tensors: list[Tensor]) -> None:
        require_writable(self._group, tensors)
        with self._lock:
            self._array[:] = array
            torch._foreach_copy_(tensors, self._views)


class Binding:
    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self._model, self.layout = model, layout
        self._stages = {
            index: _Stage(group)
            for index, group in enumerate(layout)
            if not group.role.is_constant
            and group.size <= _MOST_STAGED
            and all(slot.tensor.values < _SMALL_TENSOR for slot in group.slots)
        }
        self._members: list[Tensor | None] = []
        self._copies: dict[str, Tensor] | None = None
        self.refresh()

    def refresh(self) -> None:
        """Look the tensors up again, since modules replace their buffers and users move models."""
        members: list[Tensor | None] = []
        for module in self._model.modules():  # several times quicker than a state_dict
            members += (*module._parameters.values(), *module._buffers.values())
        if len(members) == len(self._members) > 0 and all(map(is_, members, self._members)):
            self._require_same_shapes(Role.STATISTIC, Role.COUNTER)  # these are resized in place
            return
        state = self._model.state_dict(keep_vars=True)
        self.tensors = tensors_by_group(self.layout, state)
        self._require_same_shapes(Role.STATISTIC, Role.COUNTER, Role.TRAINED, Role.FROZEN)
        self._require_nothing_new(state)
        # Extra state, or a hook, can put tensors in a state_dict that no module holds.
        are_own = {*map(id, state.values())} <= {*map(id, members)}
        self._members, self._copies = (members, None) if are_own else ([], state)

    def hand_back(self) -> None:
        """After writing, for a model whose state_dict holds copies."""
        if self._copies:
            self._model.load_state_dict(self._copies, strict=False)  # it may leave tensors out

    def named(self, role: Role) -> dict[str, Tensor]:
        return {
            plain_name(slot.tensor.name): tensor
            for group, tensors in zip(self.layout, self.tensors, strict=True)
            if group.role is role
            for slot, tensor in zip(group.slots, tensors, strict=True)
        }

    def trained(self) -> list[Tensor]:
        return list(self.named(Role.TRAINED).values())

    def read(self, index: int) -> Iterator[tuple[slice, Array]]:
        """A group piece by piece, in arrays that the caller may overwrite."""
        if index not in self._stages:
            return read_pieces(self.layout[index], self.tensors[index])
        array = self._stages[index].read(self.tensors[index])
        return ((piece, array[piece]) for piece in self.layout[index].pieces())

    def write(self, index: int, array: Array) -> None:
        if index in self._stages:
            self._stages[index].write(array, self.tensors[index])
        else:
            write_group(self.layout[index], array, self.tensors[index])

    def frozen_stamps(self) -> dict[int, bytes]:
        return {
            index: frozen_stamp(index, (values for _, values in self.read(index)))
            for index, group in enumerate(self.layout)
            if group.role is Role.FROZEN
        }

    def local_layers(self) -> dict[str, Tensor]:
        return {n: t.detach().cpu().contiguous().clone() for n, t in self.named(Role.LOCAL).items()}

    @torch.no_grad()
    def restore_local_layers(self, saved: dict[str, Tensor]) -> None:
        self.refresh()
        for group, tensors in zip(self.layout, self.tensors, strict=True):
            if group.role is Role.LOCAL and saved:
                require_writable(group, tensors)
        for name, tensor in self.named(Role.LOCAL).items():
            if name in saved and saved[name].shape == tensor.shape:
                tensor.copy_(saved[name])
        self.hand_back()

    def _require_nothing_new(self, state: dict[str, Tensor]) -> None:
        known = {plain_name(n) for g in self.layout for slot in g.slots for n in slot.tensor.names}
        for name, tensor in state.items():
            if getattr(tensor, "requires_grad", False) and plain_name(name) not in known:
                raise TrisaFedError(
                    f"'{name}' was added after the client joined, so it would never travel; add it"
                    " when you build the model, on the server too"
                )

    def _require_same_shapes(self, *roles: Role) -> None:
        for group, tensors in zip(self.layout, self.tensors, strict=True):
            if group.role not in roles:
                continue
            for slot, tensor in zip(group.slots, tensors, strict=True):
                if tensor.shape != slot.tensor.shape:
                    raise TrisaFedError(
                        f"'{slot.tensor.name}' has changed its shape to {list(tensor.shape)}; if"
                        " the first batch does that, run one through the model when you build it"
                    )

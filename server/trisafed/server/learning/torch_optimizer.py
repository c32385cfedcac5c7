"""Any torch optimizer as the server's."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import Array, Layout, Role
from trisafed.common.settings import Optimizer
from trisafed.common.tensors import shaped_view


class TorchOptimizer:
    """The optimizer sees parameters in their own shapes, as views of the flat groups."""

    def __init__(self, kind: Any, settings: Optimizer, layout: Layout, weights: Sequence[Array]):
        if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
            raise TrisaFedError(f"optimizer.name: '{settings.name}' is not a torch.optim.Optimizer")
        self._parameters = [
            (index, slot, shaped_view(weights[index], slot))
            for index, group in enumerate(layout)
            if group.role is Role.TRAINED
            for slot in group.slots
        ]
        parameters = [parameter for _, _, parameter in self._parameters]
        options: dict[str, Any] = ({"lr": settings.lr} if settings.lr else {}) | settings.options
        try:
            # A step that cannot work must fail now, and not after updates have been accepted.
            trial = [torch.ones([2] * p.dim(), dtype=p.dtype) for p in parameters]
            for parameter in trial:
                parameter.grad = torch.ones_like(parameter)
            kind(trial, **options).step()
            self._optimizer = kind(parameters, **options)
        except Exception as error:
            raise TrisaFedError(f"optimizer '{settings.name}' cannot be used: {error}") from error

    def step(self, gradients: Mapping[int, Array], inertia: float = 0) -> None:
        for index, slot, parameter in self._parameters:
            parameter.grad = shaped_view(gradients[index], slot) if index in gradients else None
        with torch.no_grad():
            self._optimizer.step()

    def state(self) -> Any:
        return self._optimizer.state_dict()

    def restore(self, state: Any) -> None:
        by_number = {int(number): values for number, values in state["state"].items()}
        self._optimizer.load_state_dict(state | {"state": by_number})

"""Applying an optimizer to the model's groups, with the state that it keeps for them."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import Array, Layout
from trisafed.common.model_file import Framework
from trisafed.common.plugins import choose
from trisafed.common.settings import Optimizer
from trisafed.server.learning.optimizers import Rule, Step
from trisafed.server.parts import OPTIMIZERS


class ServerOptimizer(Protocol):
    def step(self, gradients: Mapping[int, Array], inertia: float = 0) -> None:
        """A group with no gradient keeps its value, its state and its step count."""

    def state(self) -> Any: ...

    def restore(self, state: Any) -> None: ...


class Piecewise:
    """Applies a rule to each group, a cache's worth at a time."""

    def __init__(self, rule: Rule, layout: Layout, weights: Sequence[Array]) -> None:
        self._rule, self._layout, self._weights = rule, layout, weights
        self._steps: dict[int, int] = {}
        self._moments: dict[int, dict[str, Array]] = {}

    def step(self, gradients: Mapping[int, Array], inertia: float = 0) -> None:
        for index, gradient in gradients.items():
            weights = self._weights[index]
            if not self._moments.get(index):
                starts = self._rule.moments.items()
                self._moments[index] = {name: np.full_like(weights, at) for name, at in starts}
            self._steps[index] = self._steps.get(index, 0) + 1
            step = Step(self._steps[index], inertia)
            self._rule.prepare(self._layout[index], gradient, step)
            for piece in self._layout[index].pieces():
                moments = {name: array[piece] for name, array in self._moments[index].items()}
                self._rule(weights[piece], gradient[piece], step, **moments)

    def state(self) -> Any:
        return {"steps": self._steps, "moments": self._moments}

    def restore(self, state: Any) -> None:
        self._steps = {int(index): steps for index, steps in state["steps"].items()}
        self._moments = {
            int(index): {name: np.asarray(array) for name, array in moments.items()}
            for index, moments in state["moments"].items()
        }


def framework_of(settings: Optimizer) -> Framework:
    """Whose tensors the optimizer's state holds."""
    return "numpy" if settings.name in OPTIMIZERS else "torch"


def build_optimizer(
    settings: Optimizer, layout: Layout, weights: Sequence[Array]
) -> ServerOptimizer:
    found = choose("optimizer.name", settings.name, OPTIMIZERS)
    if framework_of(settings) == "torch":
        from trisafed.server.learning.torch_optimizer import TorchOptimizer

        return TorchOptimizer(found, settings, layout, weights)
    if settings.options:
        raise TrisaFedError("optimizer.options is for optimizers named as pkg.mod:name")
    return Piecewise(found(settings), layout, weights)

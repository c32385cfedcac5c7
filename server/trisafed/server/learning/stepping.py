"""Applying an optimizer to the model's groups, with the state that it keeps for them."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import Array, Layout
from trisafed.common.model_file import Framework
from trisafed.common.plugins import choose
from trisafed.common.settings import Optimizer
from trisafed.server.learning.optimizers import GroupState, Rule, Step
from trisafed.server.learning.restart import Restart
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
        self._states: dict[int, GroupState] = {}

    def step(self, gradients: Mapping[int, Array], inertia: float = 0) -> None:
        for index, gradient in gradients.items():
            group, weights = self._layout[index], self._weights[index]
            state = self._states.setdefault(index, GroupState())
            if not state.moments:
                starts = self._rule.moments.items()
                state.moments = {name: np.full_like(weights, at) for name, at in starts}
            state.t += 1
            step = self._rule.prepare(group, gradient, Step(state.t, inertia), state)
            for piece in group.pieces():
                moments = {name: array[piece] for name, array in state.moments.items()}
                self._rule(weights[piece], gradient[piece], step, **moments)

    def state(self) -> Any:
        states = self._states.items()
        return {
            "steps": {index: state.t for index, state in states},
            "moments": {index: state.moments for index, state in states},
            "restarts": {index: vars(state.restart) for index, state in states},
        }

    def restore(self, state: Any) -> None:
        self._states = {
            int(index): GroupState(
                t,
                {name: np.asarray(a) for name, a in state["moments"].get(index, {}).items()},
                Restart(**state.get("restarts", {}).get(index, {})),
            )
            for index, t in state["steps"].items()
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

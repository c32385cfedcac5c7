"""The global model, its optimizer and its moving average."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np

from trisafed.common.layout import Array, Layout, Role
from trisafed.common.settings import Settings
from trisafed.server.learning.folding import Folding
from trisafed.server.learning.stepping import ServerOptimizer, build_optimizer, framework_of
from trisafed.server.rules.facts import RoundClosed, Update


class GlobalModel:
    def __init__(self, layout: Layout, weights: list[Array], settings: Settings) -> None:
        self.layout = layout
        self.weights = weights  # what clients train on
        self.holds_values = settings.weighting.sends_values
        self._decay = settings.averaging.decay
        self.averages = {
            index: weights[index].copy()
            for index, group in enumerate(layout)
            if self._decay and group.role in (Role.TRAINED, Role.STATISTIC)
        }
        self._settings = settings
        self._stored_optimizer: Any = None
        # Formats 1 and 2 can hold gradients of receipted updates that no step has taken in yet.
        self._held: dict[int, Array] = {}
        self.framework = framework_of(settings.optimizer)

    @cached_property
    def optimizer(self) -> ServerOptimizer:
        """Built on first use, so that exporting a finished run needs none of the user's code."""
        optimizer = build_optimizer(self._settings.server_optimizer, self.layout, self.weights)
        if self._stored_optimizer:
            optimizer.restore(self._stored_optimizer)
            self._stored_optimizer = None
        return optimizer

    @property
    def deployed(self) -> list[Array]:
        """What is scored and exported."""
        return [self.averages.get(index, array) for index, array in enumerate(self.weights)]

    def norm(self) -> float:
        """Of the trained weights."""
        pairs = zip(self.layout, self.weights, strict=True)
        trained = (array for group, array in pairs if group.role is Role.TRAINED)
        return math.sqrt(sum(float(np.einsum("i,i", a, a, dtype=np.float64)) for a in trained))

    def copy_of_deployed(self) -> list[Array]:
        pairs = zip(self.layout, self.deployed, strict=True)
        return [array if group.role.is_constant else array.copy() for group, array in pairs]

    def step(
        self, closed: RoundClosed, updates: Sequence[Update], open_upload: Callable[[str], BinaryIO]
    ) -> set[int]:
        """Take a round in. Returns the groups that it changed."""
        folding = Folding(self.layout, self.weights, self._settings, closed, updates, open_upload)
        gradients, changed = folding.run()
        for index in gradients.keys() & self._held.keys():
            gradients[index] += self._held.pop(index)
        self.optimizer.step(gradients, closed.inertia)
        self._average(closed.round)
        return changed

    def state(self) -> dict[str, Any]:
        """All that training changes."""
        weights = {i: w for i, w in enumerate(self.weights) if not self.layout[i].role.is_constant}
        optimizer = {"held": self._held, "optimizer": self.optimizer.state()}
        return {"weights": weights, "averages": self.averages, "optimizer": optimizer}

    def restore(self, state: Mapping[str, Any]) -> set[int]:
        """In place, from a stored `state`. Returns the groups that it changed."""
        for index, array in state["weights"].items():
            np.copyto(self.weights[int(index)], np.asarray(array))  # nothing to do if they are one
        self.averages = {int(i): np.asarray(array) for i, array in state["averages"].items()}
        vars(self).pop("optimizer", None)
        self._stored_optimizer = state["optimizer"]["optimizer"]
        self._held = {int(i): np.asarray(array) for i, array in state["optimizer"]["held"].items()}
        return set(map(int, state["weights"]))

    @np.errstate(invalid="ignore")
    def _average(self, rounds: int) -> None:
        # The memory is short at first, while the model still improves with every round.
        decay = min(self._decay, (rounds - 1) / (rounds + 9))
        for index, average in self.averages.items():
            for piece in self.layout[index].pieces():
                current = self.weights[index][piece]
                lag = decay * (current - average[piece])
                if self.layout[index].role is Role.STATISTIC:
                    lag[~np.isfinite(lag)] = 0
                np.subtract(current, lag, out=average[piece])

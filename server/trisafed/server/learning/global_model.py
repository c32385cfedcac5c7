"""The global model, its optimizer and its moving average."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, BinaryIO

import numpy as np

from trisafed.common.layout import Array, Layout, Role
from trisafed.common.settings import Settings
from trisafed.server.learning.aggregation import Term, maximum, mean_gradient, mean_value
from trisafed.server.learning.cores import map_pieces
from trisafed.server.learning.optimizers import Paced, build_optimizer, framework_of
from trisafed.server.learning.uploads import section_of, stored_parts
from trisafed.server.rules.facts import RoundClosed, Update

# Between these cosines, the average goes from its whole memory to next to none.
_WANDERING, _STRAIGHT = 0.4, 0.7
_LEAST_DECAY = 1 / 64  # the lag that is left shows which way the model was going


class GlobalModel:
    def __init__(self, layout: Layout, weights: list[Array], settings: Settings) -> None:
        self.layout = layout
        self.weights = weights  # what clients train on
        self.holds_values = settings.weighting.average == "parameters"
        self._decay, self._catch_up = settings.averaging.decay, settings.averaging.catch_up
        self._pace_stale = settings.optimizer.pace_stale
        self.averages = {
            index: weights[index].copy()
            for index, group in enumerate(layout)
            if self._decay and group.role in (Role.TRAINED, Role.STATISTIC)
        }
        self._optimizer_settings = settings.optimizer
        self.stored_optimizer: Any = None
        self.framework = framework_of(settings.optimizer)

    @cached_property
    def optimizer(self) -> Paced:
        """Built on first use, so that exporting a finished run needs none of the user's code."""
        inner = build_optimizer(self._optimizer_settings, self.layout, self.weights)
        optimizer = Paced(inner, self.layout)
        if self.stored_optimizer:
            optimizer.restore(self.stored_optimizer)
            self.stored_optimizer = None
        return optimizer

    @property
    def deployed(self) -> list[Array]:
        """What is scored and exported."""
        return [self.averages.get(index, array) for index, array in enumerate(self.weights)]

    def copy_of_deployed(self) -> list[Array]:
        pairs = zip(self.layout, self.deployed, strict=True)
        return [array if group.role.is_constant else array.copy() for group, array in pairs]

    def step(
        self, closed: RoundClosed, updates: Sequence[Update], open_upload: Callable[[str], BinaryIO]
    ) -> set[int]:
        """Take a round in. Returns the groups that it changed."""
        by_task = {update.task: update for update in updates}
        counted = [(share, by_task[share.task]) for share in closed.shares if share.weight]
        carried: dict[int, list[Term]] = {}
        for share, update in counted:
            for index, part in stored_parts(self.layout, update, open_upload):
                shrink = share.shrink.get(section_of(part.group), 1) * closed.coverage
                carried.setdefault(index, []).append(Term(part, share.weight, shrink))
        # Made anew each round, so as to be gone by the time that the new version is encoded.
        trained = (index for index in sorted(carried) if self.layout[index].role is Role.TRAINED)
        gradients = {index: np.empty_like(self.weights[index]) for index in trained}
        for index, terms in carried.items():
            total = sum(term.weight for term in terms)  # of the updates that carry this group
            terms = [term._replace(weight=term.weight / total) for term in terms]
            fold = partial(self._fold, index, terms, gradients.get(index), closed)
            map_pieces(self.layout[index], fold)
        lateness = sum(s.weight * s.staleness / (1 + s.staleness) for s, _ in counted)
        # Late updates agree with one another even while the model swings, so they prove nothing.
        heading = self._heading(gradients) if self._catch_up and self._decay and not lateness else 0
        self.optimizer.step(gradients, now=1 - lateness if self._pace_stale else 1)
        self._average(closed.round, heading)
        return set(carried)

    def _fold(
        self,
        index: int,
        terms: Sequence[Term],
        gradient: Array | None,
        closed: RoundClosed,
        piece: slice,
    ) -> None:
        current = self.weights[index][piece]
        if gradient is not None:
            origin = current if self.holds_values else None
            mean_gradient(terms, piece, origin, closed.damping, out=gradient[piece])
        elif self.layout[index].role is Role.STATISTIC:
            mean_value(terms, piece, current)
        else:
            # A late update counted from an older value, and must not set a counter back.
            on_time = not any(share.staleness for share in closed.shares)
            maximum(terms, piece, current, may_fall=on_time)

    @np.errstate(all="ignore")
    def _heading(self, gradients: Mapping[int, Array]) -> float:
        """The cosine between the clients' change and the way from the average to the model."""
        along = lead_squared = change_squared = 0.0
        for index, gradient in gradients.items():
            for piece in self.layout[index].pieces():
                lead = self.weights[index][piece] - self.averages[index][piece]
                change = gradient[piece]
                # Unlike BLAS, einsum starts no threads.
                along -= float(np.einsum("i,i", lead, change))
                lead_squared += float(np.einsum("i,i", lead, lead))
                change_squared += float(np.einsum("i,i", change, change))
        lengths = math.sqrt(lead_squared * change_squared)
        return along / lengths if 0 < lengths < math.inf else 0

    @np.errstate(invalid="ignore")
    def _average(self, rounds: int, heading: float) -> None:
        # The memory is short at first, while the model still improves with every round.
        decay = min(self._decay, (rounds - 1) / (rounds + 9))
        # A model that keeps going one way has no noise to average out, and a memory only lags.
        decay = float(
            np.interp(heading, [_WANDERING, _STRAIGHT], [decay, min(decay, _LEAST_DECAY)])
        )
        for index, average in self.averages.items():
            for piece in self.layout[index].pieces():
                current = self.weights[index][piece]
                lag = decay * (current - average[piece])
                if self.layout[index].role is Role.STATISTIC:
                    lag[~np.isfinite(lag)] = 0
                np.subtract(current, lag, out=average[piece])

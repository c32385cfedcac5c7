"""From a closed round's stored updates to one gradient, and new values for the buffers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import BinaryIO

import numpy as np

from trisafed.common.layout import Array, Group, Layout, Role
from trisafed.common.settings import Settings
from trisafed.server.learning.aggregation import Term, maximum, mean_gradient, mean_value
from trisafed.server.learning.cores import spread
from trisafed.server.learning.noise import standard_normal
from trisafed.server.learning.robust import krum_rejects, middle_gradient, middle_value
from trisafed.server.learning.uploads import section_of, stored_parts
from trisafed.server.rules.facts import RoundClosed, Update


class Folding:
    def __init__(
        self,
        layout: Layout,
        weights: Sequence[Array],
        settings: Settings,
        closed: RoundClosed,
        updates: Sequence[Update],
        open_upload: Callable[[str], BinaryIO],
    ) -> None:
        self._layout, self._weights = layout, weights
        self._settings, self._closed = settings, closed
        self._origins = weights if settings.weighting.sends_values else None
        self._terms: dict[int, list[Term]] = {}
        by_task = {update.task: update for update in updates}
        self._counted = [share for share in closed.shares if share.weight]
        for share in self._counted:
            for index, part in stored_parts(layout, by_task[share.task], open_upload):
                shrink = share.shrink.get(section_of(part.group), 1)
                term = Term(share.task, part, share.weight, shrink)
                self._terms.setdefault(index, []).append(term)

    def run(self) -> tuple[dict[int, Array], set[int]]:
        """Buffers change in place. Returns the trained groups' gradients, and all that changed."""
        if self._closed.noise_key:
            # Every trained group, whoever carried it, and no buffer: nothing else is clipped.
            self._terms = {index: self._terms.get(index, []) for index in self._trained()}
        elif (rule := self._settings.aggregation.name) != "mean":
            self._drop_buffers_that_few_changed()
            if rule == "multi_krum":
                self._keep_krums_choice()
        # Made anew each round, so as to be gone by the time that the new version is encoded.
        gradients = {
            i: np.empty_like(self._weights[i]) for i in self._trained() if i in self._terms
        }
        for index, terms in self._terms.items():
            group, gradient = self._layout[index], gradients.get(index)
            if self._closed.noise_key:
                spread(
                    partial(self._noised_sum, index, terms, gradients[index]), group.pieces(), group
                )
                _clear_gaps(group, gradients[index])
            elif self._takes_middle(group):
                for piece in group.pieces():  # in turn, since each takes much memory
                    self._middle(index, terms, gradient, piece)
            else:
                total = sum(term.weight for term in terms)  # of the updates that carry this group
                terms = [term._replace(weight=term.weight / total) for term in terms]
                spread(partial(self._mean, index, terms, gradient), group.pieces(), group)
        return gradients, set(self._terms)

    def _trained(self) -> list[int]:
        return [index for index, group in enumerate(self._layout) if group.role is Role.TRAINED]

    def _origin(self, index: int, piece: slice) -> Array | None:
        return self._origins[index][piece] if self._origins else None

    def _takes_middle(self, group: Group) -> bool:
        """Krum judges by trained values, so it cannot vouch for buffers."""
        rule = self._settings.aggregation.name
        return rule != "mean" and (rule != "multi_krum" or group.role is not Role.TRAINED)

    def _drop_buffers_that_few_changed(self) -> None:
        """Those who left a buffer as it was have a say too."""
        self._terms = {
            index: terms
            for index, terms in self._terms.items()
            if self._layout[index].role is Role.TRAINED or 2 * len(terms) > len(self._counted)
        }

    def _keep_krums_choice(self) -> None:
        trained = {index: self._terms[index] for index in self._trained() if index in self._terms}
        rejects = krum_rejects(trained, self._origins, self._settings.aggregation)
        for index, terms in trained.items():
            self._terms[index] = [t._replace(weight=1) for t in terms if t.task not in rejects]
            if not self._terms[index]:
                del self._terms[index]

    def _mean(
        self, index: int, terms: Sequence[Term], gradient: Array | None, piece: slice
    ) -> None:
        current, closed = self._weights[index][piece], self._closed
        if gradient is not None:
            mean_gradient(terms, piece, self._origin(index, piece), closed.damping, gradient[piece])
        elif self._layout[index].role is Role.STATISTIC:
            mean_value(terms, piece, current)
        else:
            # A late update counted from an older value, and must not set a counter back.
            on_time = not any(share.staleness for share in closed.shares)
            maximum(terms, piece, current, may_fall=on_time)

    def _middle(
        self, index: int, terms: Sequence[Term], gradient: Array | None, piece: slice
    ) -> None:
        settings = self._settings.aggregation
        if gradient is None:
            middle_value(terms, piece, self._weights[index][piece], settings)
        else:
            origin, damping = self._origin(index, piece), self._closed.damping
            middle_gradient(terms, piece, origin, damping, gradient[piece], settings)

    def _noised_sum(self, index: int, terms: Sequence[Term], gradient: Array, piece: slice) -> None:
        """In float64, so that rounding to the weights' precision hides the noise's own gaps."""
        key = f"{self._closed.noise_key} {index} {piece.start}"
        total = self._closed.noise * standard_normal(key, piece.stop - piece.start)
        for term in terms:
            total -= term.weight * term.shrink * term.part.read(piece).astype(np.float64)
        gradient[piece] = total


def _clear_gaps(group: Group, gradient: Array) -> None:
    """Clients would send noise between tensors back as a change, which counts towards the clip."""
    ends = [*(slot.offset for slot in group.slots[1:]), group.size]
    for slot, end in zip(group.slots, ends, strict=True):
        gradient[slot.offset + slot.tensor.values : end] = 0

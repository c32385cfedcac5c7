"""How many bits of mantissa a group's offset needs, so that rounding hides no step of training."""

import math
from collections import deque
from collections.abc import Iterable

import numpy as np

from trisafed.common.codecs.floating import MOST_BITS
from trisafed.common.layout import Array, Group

_FIRST_BITS = 5
_SAMPLE, _LEAST_PER_TENSOR = 4096, 32
_PATIENCE = 8  # steps that must all need fewer bits, before the bits fall
# A step below this share of its weight is float32's own rounding. A bias that a normalisation
# cancels takes only such steps, and would make its whole group nearly lossless.
_JITTER = 2.0**-21


class Precision:
    """Keeps 2^bits above the typical ratio of offset to step, in the most demanding tensor.

    The rounding error is then typically under half a step. As a run converges its steps shrink,
    and its downloads approach lossless.
    """

    def __init__(self, group: Group, weights: Array, anchors: Iterable[Array]) -> None:
        starts = np.array([slot.offset for slot in group.slots])
        self._sizes = np.array([slot.tensor.values for slot in group.slots])
        shape = len(starts), max(_LEAST_PER_TENSOR, _SAMPLE // len(starts))
        within = np.random.default_rng(0).integers(self._sizes[:, None], size=shape)
        self._positions = starts[:, None] + np.sort(within)  # a row for each tensor
        flat = self._positions.ravel()
        sampled = [
            values[flat[slice(*flat.searchsorted((piece.start, piece.stop)))] - piece.start]
            for piece, values in zip(group.pieces(), anchors, strict=True)
        ]
        self._anchor = np.concatenate(sampled).reshape(shape)
        self._weights, self._last = weights, weights[self._positions]
        self._needs = deque([_FIRST_BITS], maxlen=_PATIENCE)
        self.bits = _FIRST_BITS
        self.moved_share = 0.0  # of the group's values, in the last step

    @np.errstate(all="ignore")
    def follow_step(self) -> None:
        now = self._weights[self._positions]
        steps, self._last = np.abs(now - self._last), now
        moved = steps > _JITTER * np.abs(now)
        self.moved_share = float(np.average(moved.mean(axis=1), weights=self._sizes))
        octaves = np.log2(np.abs(now - self._anchor) / steps)
        moved &= np.isfinite(octaves)
        if not moved.any():
            return
        typical = np.where(moved, octaves, 0).sum(axis=1) / np.maximum(moved.sum(axis=1), 1)
        self._needs.append(min(max(math.ceil(typical.max()), 1), MOST_BITS))
        # A change of bits alters every value, so that nobody can be sent a patch.
        if not self.bits - 1 <= (need := max(self._needs)) <= self.bits:
            self.bits = need

"""Folding a round's updates together, one piece at a time. Each role has its own rule."""

from typing import Protocol

import numpy as np

from trisafed.common.layout import Array


class Fold(Protocol):
    def add(self, piece: slice, values: Array, weight: float, shrink: float) -> None:
        """Take in one piece of one update. Over the updates, the weights sum to 1."""

    def finish(self) -> None: ...


class Gradient:
    """Trained parameters: the mean change, negated, is written to `out`."""

    def __init__(self, out: Array, damping: float, origin: Array | None) -> None:
        self._out, self._damping, self._origin = out, damping, origin
        self._filled = 0

    def add(self, piece: slice, values: Array, weight: float, shrink: float) -> None:
        if self._origin is not None:  # the update holds parameters, not changes
            values -= self._origin[piece]
        factor = -weight * shrink * self._damping
        if piece.stop > self._filled:
            np.multiply(values, factor, out=self._out[piece])
            self._filled = piece.stop
        else:
            values *= factor
            self._out[piece] += values

    def finish(self) -> None:
        pass


class Mean:
    """Statistics: averaged as values and never optimised, so a variance stays positive."""

    def __init__(self, current: Array) -> None:
        self._current = current
        self._sum = np.zeros(len(current), np.float64)
        self._low, self._high = np.full_like(current, np.inf), np.full_like(current, -np.inf)

    @np.errstate(invalid="ignore")
    def add(self, piece: slice, values: Array, weight: float, shrink: float) -> None:
        if shrink < 1:
            current = self._current[piece]
            values = np.where(
                np.isfinite(current), (1 - shrink) * current + shrink * values, values
            )
        self._sum[piece] += weight * values.astype(np.float64)
        np.minimum(self._low[piece], values, out=self._low[piece])
        np.maximum(self._high[piece], values, out=self._high[piece])

    def finish(self) -> None:
        # The clip keeps a value on which all agree exact.
        self._current[:] = np.clip(self._sum, self._low, self._high)


class Maximum:
    """Counters. They never pass through floats."""

    def __init__(self, current: Array, may_fall: bool) -> None:
        self._current = current
        self._filled = 0 if may_fall else len(current)

    def add(self, piece: slice, values: Array, weight: float, shrink: float) -> None:
        if piece.stop > self._filled:
            self._current[piece] = values
            self._filled = piece.stop
        else:
            np.maximum(self._current[piece], values, out=self._current[piece])

    def finish(self) -> None:
        pass

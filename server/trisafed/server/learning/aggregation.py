"""The weighted mean of one piece, where the weights sum to 1. Each role has its own rule."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trisafed.common.layout import Array
from trisafed.server.learning.uploads import StoredPart


class Term(NamedTuple):
    """What one update brings to one group."""

    task: int
    part: StoredPart
    weight: float
    shrink: float


def mean_gradient(
    terms: Sequence[Term], piece: slice, origin: Array | None, damping: float, out: Array
) -> None:
    """Trained parameters: the mean change, negated. With an `origin`, updates hold parameters."""
    for number, term in enumerate(terms):
        change = term.part.read(piece)
        if origin is not None:
            change -= origin
        factor = -term.weight * term.shrink * damping
        if number:
            change *= factor
            out += change
        else:
            np.multiply(change, factor, out=out)


@np.errstate(invalid="ignore")
def mean_value(terms: Sequence[Term], piece: slice, current: Array) -> None:
    """Statistics: averaged as values and never optimised, so a variance stays positive."""
    total = np.zeros(len(current), np.float64)
    low, high = np.full_like(current, np.inf), np.full_like(current, -np.inf)
    for term in terms:
        values = term.part.read(piece)
        if term.shrink < 1:
            nearer = (1 - term.shrink) * current + term.shrink * values
            values = np.where(np.isfinite(current), nearer, values)
        total += term.weight * values.astype(np.float64)
        np.minimum(low, values, out=low)
        np.maximum(high, values, out=high)
    current[:] = np.clip(total, low, high)  # a value on which all agree stays exact


def maximum(terms: Sequence[Term], piece: slice, current: Array, may_fall: bool) -> None:
    """Counters. They never pass through floats."""
    if may_fall:
        current[:] = terms[0].part.read(piece)
    for term in terms:
        np.maximum(current, term.part.read(piece), out=current)

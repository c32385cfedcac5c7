"""Aggregation that a minority of hostile clients cannot steer. Claimed weights play no part."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trisafed.common.layout import Array
from trisafed.common.settings import Aggregation
from trisafed.server.learning.aggregation import Term

_TABLE_BYTES = 2**26  # more updates than fit are read in several passes


def _tables(terms: Sequence[Term], piece: slice) -> Iterator[tuple[slice, Array]]:
    """Spans of the piece, each with a row for every update."""
    dtype, length = np.dtype(terms[0].part.group.dtype), piece.stop - piece.start
    width = max(1, _TABLE_BYTES // (len(terms) * dtype.itemsize))
    for start in range(0, length, width):
        span = slice(start, min(start + width, length))
        table = np.empty((len(terms), span.stop - span.start), dtype)
        for row, term in zip(table, terms, strict=True):
            row[:] = term.part.read(piece)[span]
        yield span, table


def _changes(
    terms: Sequence[Term], piece: slice, origin: Array | None
) -> Iterator[tuple[slice, Array]]:
    for span, table in _tables(terms, piece):
        if origin is not None:
            table -= origin[span]
        table *= np.array([[term.shrink] for term in terms], table.dtype)
        yield span, table


def _hostile(count: int, settings: Aggregation) -> int:
    """How many of a round's updates to allow for. Always fewer than half."""
    share = 0.5 if settings.name == "median" else settings.hostile
    return min(math.ceil(round(share * count, 9)), (count - 1) // 2)


@np.errstate(invalid="ignore")
def _middle(table: Array, settings: Aggregation) -> Array:
    """Each column's mean without its extremes. The median is the case that trims the most."""
    table.sort(axis=0)
    trimmed = _hostile(len(table), settings)
    kept = table[trimmed : len(table) - trimmed]
    if table.dtype.kind != "f":
        return np.asarray(kept[-1])  # counters never pass through floats
    return np.asarray(np.clip(kept.mean(axis=0, dtype=np.float64), kept[0], kept[-1]))


def middle_gradient(
    terms: Sequence[Term],
    piece: slice,
    origin: Array | None,
    damping: float,
    out: Array,
    settings: Aggregation,
) -> None:
    for span, table in _changes(terms, piece, origin):
        out[span] = -damping * _middle(table, settings)


def middle_value(terms: Sequence[Term], piece: slice, out: Array, settings: Aggregation) -> None:
    for span, table in _tables(terms, piece):
        out[span] = _middle(table, settings)


def _squared_distances(table: Array) -> Array:
    wide = table.astype(np.float64)  # the difference of large squares needs it
    products = wide @ wide.T
    lengths = products.diagonal()
    return np.asarray(lengths[:, None] + lengths - 2 * products)


def krum_rejects(
    trained: Mapping[int, Sequence[Term]], origins: Sequence[Array] | None, settings: Aggregation
) -> set[int]:
    """Multi-Krum: the tasks whose updates lie farthest from their nearest neighbours.

    Two updates are compared on the groups that both carry, by their mean squared difference.
    """
    tasks = sorted({term.task for terms in trained.values() for term in terms})
    if not (hostile := _hostile(len(tasks), settings)):
        return set()
    squares, shared = np.zeros((2, len(tasks), len(tasks)))
    for index, terms in trained.items():
        rows = np.searchsorted(tasks, [term.task for term in terms])
        pairs, group = np.ix_(rows, rows), terms[0].part.group
        shared[pairs] += group.size
        for piece in group.pieces():
            for _, table in _changes(terms, piece, origins[index][piece] if origins else None):
                squares[pairs] += _squared_distances(table)
    distances = np.divide(squares, shared, out=np.full_like(squares, np.inf), where=shared > 0)
    np.fill_diagonal(distances, np.inf)
    scores = np.sort(distances)[:, : max(1, len(tasks) - hostile - 2)].sum(axis=1)
    return {tasks[row] for row in np.argsort(scores, kind="stable")[-hostile:]}

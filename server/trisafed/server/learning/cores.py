"""Spreading a large group's pieces over the cores. numpy lets go of the GIL while it works."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from trisafed.common.layout import Group

T = TypeVar("T")

_THREADS = min(os.cpu_count() or 1, 4)  # by then, memory is the limit
_FEWEST_PIECES = 4


def map_pieces(group: Group, work: Callable[[slice], T]) -> list[T]:
    pieces = list(group.pieces())
    if len(pieces) < _FEWEST_PIECES:
        return list(map(work, pieces))
    with ThreadPoolExecutor(_THREADS, "pieces") as pool:
        return list(pool.map(work, pieces))

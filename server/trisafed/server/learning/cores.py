"""Spreading the work on a large group over the cores. numpy lets go of the GIL while it works."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from trisafed.common.layout import Group

Part = TypeVar("Part")
T = TypeVar("T")

_THREADS = min(os.cpu_count() or 1, 4)  # by then, memory is the limit
_FEWEST_VALUES = 2**20


def spread(work: Callable[[Part], T], parts: Iterable[Part], group: Group) -> list[T]:
    if group.size < _FEWEST_VALUES:
        return list(map(work, parts))
    with ThreadPoolExecutor(_THREADS, "arithmetic") as pool:
        return list(pool.map(work, parts))

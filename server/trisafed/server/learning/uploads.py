"""Checking an upload as it arrives, and reading it back."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from trisafed.common.codecs import CODECS, codec_named, decode_piece
from trisafed.common.errors import Refused
from trisafed.common.layout import Array, Group, Layout, Role
from trisafed.server.integrity import Damaged, checksum
from trisafed.server.rules.facts import Section, Update

_SKETCH = 32

Parts = Sequence[tuple[int, str]]


def section_of(group: Group) -> Section:
    if group.role is Role.TRAINED:
        return "deep" if group.deep else "shallow"
    return "statistics"


def _pieces(layout: Layout, parts: Parts) -> Iterator[tuple[int, str, slice]]:
    return ((index, codec, piece) for index, codec in parts for piece in layout[index].pieces())


def check_parts(layout: Layout, parts: Parts, asked: list[int]) -> None:
    indices = [index for index, _ in parts]
    if indices != sorted(set(indices)) or any(index >= len(layout) for index in indices):
        raise Refused(f"the parts must name groups below {len(layout)}, in rising order")
    for index, codec in parts:
        codec_named(codec)
        if layout[index].role.is_constant:
            raise Refused(f"group {index} is {layout[index].role}, and is never uploaded")
        if codec != "lossless" and not layout[index].roundable:
            raise Refused(f"group {index} must be sent lossless")
    trained = [index for index in indices if layout[index].role is Role.TRAINED]
    if trained != asked:
        raise Refused(f"the task asks for trained groups {asked}, not {trained}")


class Inspection:
    """Refuses pieces that are malformed or not finite, and measures how far the update moves."""

    def __init__(self, layout: Layout, parts: Parts, weights: list[Array], values: bool) -> None:
        self._layout, self._weights, self._holds_values = layout, weights, values
        self._expected = deque(_pieces(layout, parts))
        self._squares: defaultdict[int, float] = defaultdict(float)  # by group
        self._lengths: list[int] = []
        self._sketch = np.zeros(_SKETCH)

    @property
    def is_complete(self) -> bool:
        return not self._expected

    @np.errstate(all="ignore")
    def take(self, pieces: Iterable[bytes | memoryview]) -> None:
        for data in pieces:
            if self.is_complete:
                raise Refused("wrong length: the upload has more pieces than its parts need")
            index, codec, piece = self._expected.popleft()
            group = self._layout[index]
            values = decode_piece(codec, data, piece, group.dtype)
            if CODECS[codec].size(len(values), group.dtype) is None:
                self._lengths.append(len(data))
            if group.role is Role.COUNTER:
                continue
            if group.role is Role.STATISTIC or self._holds_values:
                current = self._weights[index][piece]
                # Masks and range observers start out infinite, and may stay so.
                unbounded = ~np.isfinite(current)
                values = np.where(unbounded & ~np.isnan(values), 0, values - current)
                values[np.isnan(current)] = 0
            square = float(np.einsum("i,i", values, values))
            if not math.isfinite(square):
                raise Refused(_describe_fault(group, piece, values))
            self._squares[index] += square
            if section_of(group) == "shallow":
                whole = len(values) // _SKETCH * _SKETCH
                self._sketch += np.einsum("ij->j", values[:whole].reshape(-1, _SKETCH))
                self._sketch[: len(values) - whole] += values[whole:]

    def measured(self, update: Update) -> Update:
        sections: defaultdict[Section, float] = defaultdict(float)
        for index, square in self._squares.items():
            sections[section_of(self._layout[index])] += square
        return replace(
            update,
            norms={section: math.sqrt(square) for section, square in sections.items()},
            moves={index: math.sqrt(square) for index, square in self._squares.items()},
            sketch=tuple(self._sketch.tolist()),
            lengths=tuple(self._lengths),
        )


def _describe_fault(group: Group, piece: slice, values: Array) -> str:
    position = int(np.argmax(np.abs(values)))  # finds a NaN too
    fault = "NaN or infinity" if not np.isfinite(values[position]) else "absurdly large values"
    name = group.name_at(piece.start + position)
    return f"tensor '{name}' holds {fault}; if training diverged, lower the learning rate"


@dataclass(frozen=True)
class StoredPart:
    """One group of a stored upload. Any thread may read any piece of it."""

    open: Callable[[], BinaryIO]
    group: Group
    codec: str
    bounds: Sequence[int]  # where in the file each piece starts, and where the last ends
    checksums: Sequence[int]  # none in a simulation, or from formats 1 and 2

    def read(self, piece: slice) -> Array:
        """The values, in an array that the caller may overwrite."""
        number = piece.start // next(self.group.pieces()).stop  # all but the last are as long
        return decode_piece(self.codec, self.checked_bytes(number), piece, self.group.dtype)

    def checked_bytes(self, number: int) -> memoryview:
        start, stop = self.bounds[number : number + 2]
        data = np.empty(stop - start, np.uint8).data
        with self.open() as file:
            file.seek(start)
            if file.readinto(data) < len(data):  # type: ignore[attr-defined]
                raise Damaged(Path(file.name), "is cut short")
            if self.checksums and checksum(data) != self.checksums[number]:
                raise Damaged(Path(file.name), "is damaged: it fails its checksum")
        return data


def stored_parts(
    layout: Layout, update: Update, open_upload: Callable[[str], BinaryIO]
) -> Iterator[tuple[int, StoredPart]]:
    offset, recorded, checksums = 0, iter(update.lengths), iter(update.checksums)
    for index, codec in update.parts:
        group = layout[index]
        fixed = (CODECS[codec].size(p.stop - p.start, group.dtype) for p in group.pieces())
        sizes = [next(recorded) if size is None else size for size in fixed]
        bounds, own = list(accumulate(sizes, initial=offset)), list(islice(checksums, len(sizes)))
        yield index, StoredPart(partial(open_upload, update.file), group, codec, bounds, own)
        offset = bounds[-1]


def stored_pieces(
    layout: Layout, update: Update, open_upload: Callable[[str], BinaryIO]
) -> Iterator[memoryview]:
    for _, part in stored_parts(layout, update, open_upload):
        yield from map(part.checked_bytes, range(len(part.bounds) - 1))


def check_stored(layout: Layout, update: Update, open_upload: Callable[[str], BinaryIO]) -> None:
    for _ in stored_pieces(layout, update, open_upload):
        pass

"""A folder of images, with one subfolder per class."""

import math
import os
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median_high
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from trisafed.common.data.base import Source, Split, check_size, class_indices, warn_once
from trisafed.common.data.disclosure import describe_labels, describe_range
from trisafed.common.data.examples import Examples, as_floats
from trisafed.common.data.files import IMAGE_SUFFIXES, Listing, Stamp, stamp
from trisafed.common.data.pixels import Pixels, decode, extremes, is_deep, stored_shape
from trisafed.common.data.schema import MAX_SIDE, Schema, SiteSummary
from trisafed.common.errors import TrisaFedError

HEADERS_SAMPLED = 200
RANGES_SAMPLED = 50
FAR_OFF = 16  # the ratio of 16 bits to 12

T = TypeVar("T")


class ImageSource(Source):
    def __init__(self, folder: Path, split: Split) -> None:
        super().__init__(str(folder))
        self._listing = Listing(folder, IMAGE_SUFFIXES, split)
        self._listed: list[str] = []
        self._stamps: dict[str, Stamp | None] = {}
        self._decoded_for: Schema | None = None
        self._decoded: dict[str, tuple[Stamp | None, Pixels | None]] = {}
        self._unreadable: list[str] = []

    def _refresh(self) -> bool:
        listed = self._listing.files()
        # Finishing a half-written file does not touch its folder, so those are watched singly.
        if listed is self._listed and all(
            stamp(p) == self._stamps.get(p) for p in self._unreadable
        ):
            return False
        stamps = {path: stamp(path) for path in listed if os.sep in self._relative(path)}
        if loose := [path for path in listed if path not in stamps]:
            problem = f"{loose[0]} has no class: images belong in one subfolder per class"
            if not stamps:
                raise TrisaFedError(problem)
            warn_once(problem)
        changed, self._listed, self._stamps = stamps != self._stamps, listed, stamps
        return changed

    def _relative(self, path: str) -> str:
        return path[len(str(self._listing.part)) :].lstrip(os.sep)

    def _class_of(self, path: str) -> str:
        return self._relative(path).partition(os.sep)[0]

    def _describe(self) -> SiteSummary:
        paths = list(self._stamps)
        target, classes = describe_labels("class", Counter(map(self._class_of, paths)))
        shapes = list(_sample(paths, HEADERS_SAMPLED, stored_shape).values())
        if not shapes:
            return SiteSummary(kind="images", target=target, classes=classes)
        channels, heights, widths = zip(*shapes, strict=True)
        sides = median_high(heights), median_high(widths)
        shrink = min(1, MAX_SIDE / max(sides))
        height, width = (4 * max(1, round(side * shrink / 4)) for side in sides)
        black, white = _own_range(paths)
        pixels = {"channels": max(channels), "height": height, "width": width}
        return SiteSummary(
            kind="images", target=target, classes=classes, black=black, white=white, **pixels
        )

    def _build(self, schema: Schema | None) -> Examples:
        schema = self._require(schema, "images")
        shape = schema.channels, schema.height, schema.width
        check_size(self.name, len(self._stamps), math.prod(shape))
        if schema != self._decoded_for:
            self._decoded_for, self._decoded = schema, {}
        if not self._decoded:
            _warn_of_another_range(self.name, list(self._stamps), schema)
        self._decoded = {p: entry for p, entry in self._decoded.items() if p in self._stamps}
        for path, seen in self._stamps.items():
            if path not in self._decoded or self._decoded[path][0] != seen:
                try:
                    self._decoded[path] = seen, decode(path, schema)
                except TrisaFedError as error:
                    warn_once(f"{error}; it is left out until it changes")
                    self._decoded[path] = seen, None
        good = {path: pixels for path, (_, pixels) in self._decoded.items() if pixels is not None}
        self._unreadable = [path for path in self._decoded if path not in good]
        paths = list(good)
        inputs = _stack(self.name, good.values(), shape)
        # Keep views of the one array, so that no image is in memory twice.
        self._decoded |= {p: (self._stamps[p], v) for p, v in zip(paths, inputs, strict=True)}
        names, codes = np.unique([self._class_of(path) for path in paths], return_inverse=True)
        targets = class_indices(names.tolist(), codes, schema, paths.__getitem__)
        keys = torch.tensor([zlib.crc32(os.fsencode(self._relative(path))) for path in paths])
        return Examples(torch.from_numpy(inputs), torch.from_numpy(targets), keys)


def read_images(paths: list[str], schema: Schema) -> Tensor:
    check_size(paths[0], len(paths), 4 * schema.channels * schema.height * schema.width)  # floats
    _warn_of_another_range(os.path.commonpath(paths), paths, schema)
    shape = schema.channels, schema.height, schema.width
    inputs = _stack(paths[0], [decode(path, schema) for path in paths], shape)
    return as_floats(torch.from_numpy(inputs))


def _stack(name: str, images: Collection[Pixels], shape: tuple[int, int, int]) -> Pixels:
    """They stay bytes unless one of them is deep."""
    if all(image.dtype == np.uint8 for image in images):
        return np.array(list(images), np.uint8).reshape(-1, *shape)
    check_size(name, len(images), 4 * math.prod(shape))
    return np.stack([i / np.float32(255) if i.dtype == np.uint8 else i for i in images])


def _sample(paths: Sequence[str], most: int, read: Callable[[str], T]) -> dict[str, T]:
    found = {}
    for path in paths[:: 1 + len(paths) // most]:
        with suppress(TrisaFedError):  # it is named when it is decoded
            found[path] = read(path)
    return found


def _own_range(paths: Sequence[str]) -> tuple[float, float]:
    """That of the deep images among these. It is empty if there are none."""
    deep = [path for path, found in _sample(paths, HEADERS_SAMPLED, is_deep).items() if found]
    ranges = list(_sample(deep, RANGES_SAMPLED, extremes).values())
    return describe_range(ranges) if ranges else (0, 0)


def _warn_of_another_range(name: str, paths: Sequence[str], schema: Schema) -> None:
    black, white = _own_range(paths)
    if black == white:
        return
    own, agreed = white - black, schema.white - schema.black
    covering = max(white, schema.white) - min(black, schema.black)
    if not schema.has_range:
        problem = "an older release began this run, which keeps only their top 8 bits"
    elif covering >= FAR_OFF * min(own, agreed):
        problem = (
            f"the run's lie between {schema.black:g} and {schema.white:g};"
            " check that all sites store them alike"
        )
    else:
        return
    warn_once(f"{name}: the pixels lie between {black:g} and {white:g}, but {problem}")

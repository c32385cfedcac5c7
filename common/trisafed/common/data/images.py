"""A folder of images, with one subfolder per class."""

import math
import os
import zlib
from collections import Counter
from pathlib import Path
from statistics import median_high

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from trisafed.common.data.base import Source, Split, check_size, class_indices, warn_once
from trisafed.common.data.disclosure import describe_labels
from trisafed.common.data.examples import Examples
from trisafed.common.data.files import IMAGE_SUFFIXES, Listing, Stamp, stamp
from trisafed.common.data.schema import MAX_SIDE, Schema, SiteSummary
from trisafed.common.errors import TrisaFedError

HEADERS_SAMPLED = 200
UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)

Pixels = NDArray[np.uint8]


class ImageSource(Source):
    def __init__(self, folder: Path, split: Split) -> None:
        super().__init__(str(folder))
        self._listing = Listing(folder, IMAGE_SUFFIXES, split)
        self._listed: list[str] = []
        self._stamps: dict[str, Stamp | None] = {}
        self._shape = (0, 0, 0)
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
        sample = paths[:: 1 + len(paths) // HEADERS_SAMPLED]
        shapes = [shape for shape in map(_stored_shape, sample) if shape]
        if not shapes:
            return SiteSummary(kind="images", target=target, classes=classes)
        channels, heights, widths = zip(*shapes, strict=True)
        sides = median_high(heights), median_high(widths)
        shrink = min(1, MAX_SIDE / max(sides))
        height, width = (4 * max(1, round(side * shrink / 4)) for side in sides)
        size = {"channels": max(channels), "height": height, "width": width}
        return SiteSummary(kind="images", target=target, classes=classes, **size)

    def _build(self, schema: Schema | None) -> Examples:
        schema = self._require(schema, "images")
        shape = schema.channels, schema.height, schema.width
        check_size(self.name, len(self._stamps), math.prod(shape))
        if shape != self._shape:
            self._shape, self._decoded = shape, {}
        self._decoded = {p: entry for p, entry in self._decoded.items() if p in self._stamps}
        for path, seen in self._stamps.items():
            if path not in self._decoded or self._decoded[path][0] != seen:
                try:
                    self._decoded[path] = seen, _decode(path, schema)
                except TrisaFedError as error:
                    warn_once(f"{error}; it is left out until it changes")
                    self._decoded[path] = seen, None
        good = {path: pixels for path, (_, pixels) in self._decoded.items() if pixels is not None}
        self._unreadable = [path for path in self._decoded if path not in good]
        paths = list(good)
        inputs = np.array(list(good.values()), np.uint8).reshape(-1, *shape)
        # Keep views of the one array, so that no image is in memory twice.
        self._decoded |= {p: (self._stamps[p], v) for p, v in zip(paths, inputs, strict=True)}
        names, codes = np.unique([self._class_of(path) for path in paths], return_inverse=True)
        targets = class_indices(names.tolist(), codes, schema, paths.__getitem__)
        keys = torch.tensor([zlib.crc32(os.fsencode(self._relative(path))) for path in paths])
        return Examples(torch.from_numpy(inputs), torch.from_numpy(targets), keys)


def read_images(paths: list[str], schema: Schema) -> Tensor:
    check_size(paths[0], len(paths), 4 * schema.channels * schema.height * schema.width)  # floats
    return torch.from_numpy(np.stack([_decode(path, schema) for path in paths])) / 255


def _stored_shape(path: str) -> tuple[int, int, int] | None:
    try:
        with Image.open(path) as image:
            sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            height, width = image.size if sideways else image.size[::-1]
            return 1 if Image.getmodebase(image.mode) == "L" else 3, height, width
    except UNREADABLE:
        return None


def _decode(path: str, schema: Schema) -> Pixels:
    try:
        with Image.open(path) as stored:
            stored.draft(None, (2 * MAX_SIDE, 2 * MAX_SIDE))  # JPEG decodes faster when smaller
            image = _eight_bit(ImageOps.exif_transpose(stored))
            image = image.convert("L" if schema.channels == 1 else "RGB")
            pixels = np.asarray(image.resize((schema.width, schema.height)))
            return pixels.reshape(schema.height, schema.width, schema.channels).transpose(2, 0, 1)
    except UNREADABLE as error:
        raise TrisaFedError(f"cannot read the image {path}: {error}") from error


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep pixels, and shows what transparency hides."""
    if image.mode == "F":
        raise ValueError("floating-point pixels have no known range")
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image

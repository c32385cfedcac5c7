"""Decoding one image file.

A byte runs from black to white. Deep pixels, which are any others, have no such range: a scanner
may use 12 of their 16 bits. They are scaled by the range in the run's schema.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, SAMPLEFORMAT

from trisafed.common.data.schema import MAX_NUMBER, MAX_SIDE, Schema
from trisafed.common.errors import TrisaFedError

MAX_PIXELS = 8192**2
_UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as in Pillow's conversion to grey
_UNSIGNED, _SIGNED = 1, 2  # TIFF's sample formats
_MARKERS = (-(2**31), -(2**15), 2**15 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)

Pixels = NDArray[np.uint8] | NDArray[np.float32]


def stored_shape(path: str) -> tuple[int, int, int]:
    """Channels, height and width, once upright."""
    with _opened(path) as image:
        is_grey = Image.getmodebase(image.mode) == "L" or _raw_mode(image) == "LA;16B"
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        # Pillow gives the size of a TIFF file upright already.
        height, width = image.size if turned and image.format != "TIFF" else image.size[::-1]
        return 1 if is_grey else 3, height, width


def is_deep(path: str) -> bool:
    with _opened(path) as image:
        return _is_deep(image)


def extremes(path: str) -> tuple[float, float]:
    """Of a deep image at about the size that a model sees, where a hot pixel counts for little."""
    with _opened(path) as image:
        bands, _ = _deep_bands(path, image)
        height, width = (min(side, MAX_SIDE) for side in bands[0].shape)
        small = [_resized(band, width, height, Image.Resampling.BOX) for band in bands]
        return float(np.min(small)), float(np.max(small))


def decode(path: str, schema: Schema) -> Pixels:
    """C×H×W: bytes, or else floats in which the run's black is 0 and its white is 1."""
    with _opened(path) as image:
        image.draft(None, (2 * MAX_SIDE, 2 * MAX_SIDE))  # JPEG decodes faster when smaller
        if schema.has_range and _is_deep(image):
            return _scaled(*_deep_bands(path, image), schema)
        ImageOps.exif_transpose(image, in_place=True)
        plain = _eight_bit(image).convert("L" if schema.channels == 1 else "RGB")
        pixels: NDArray[np.uint8] = np.asarray(plain.resize((schema.width, schema.height)))
        return pixels.reshape(schema.height, schema.width, schema.channels).transpose(2, 0, 1)


@contextmanager
def _opened(path: str) -> Iterator[ImageFile]:
    try:
        # Given a path, Pillow maps a plain TIFF file, and scrambles it if it lies on its side.
        with Path(path).open("rb") as file, Image.open(file) as image:
            is_drafted = isinstance(image, JpegImageFile)  # and so decoded at an eighth of its size
            if image.width * image.height > MAX_PIXELS and not is_drafted:
                raise ValueError(
                    f"its {image.width}×{image.height} pixels are over the limit of {MAX_PIXELS:,}"
                )
            yield image
    except UnidentifiedImageError:
        raise TrisaFedError(f"cannot read the image {path}: its format is not known") from None
    except _UNREADABLE as error:
        raise TrisaFedError(f"cannot read the image {path}: {error}") from error


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep pixels, and shows what transparency hides."""
    if image.mode == "F":
        raise ValueError("this run has no range for floating-point pixels")
    if image.mode.startswith("I"):  # a model from before schemas had a range knows the top byte
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _is_deep(image: ImageFile) -> bool:
    if image.mode.startswith(("I", "F")):
        return True
    if image.format == "TIFF":
        return _tag(image, BITSPERSAMPLE) > 8 or _tag(image, SAMPLEFORMAT) == _SIGNED
    if image.format == "PPM":
        arguments = image.tile[0].args
        return isinstance(arguments, tuple) and len(arguments) == 2 and arguments[1] > 255
    return image.format == "PNG" and ";16" in _raw_mode(image)


def _deep_bands(path: str, image: ImageFile) -> tuple[list[NDArray[Any]], NDArray[Any] | None]:
    """The upright grey or colour bands with the values that are stored, and the opacity."""
    raw, sample_format = _raw_mode(image), _tag(image, SAMPLEFORMAT)
    if raw == "LA;16B":
        grey, alpha = np.moveaxis(_unpacked(image, "RGBA").view(">u2"), 2, 0)
        return [grey], alpha / np.float32(65535)
    if len(image.getbands()) > 1:
        if not re.fullmatch("RGB[AX]?;16[BLN]", raw) or _tag(image, PLANAR_CONFIGURATION) != 1:
            raise ValueError("its deep colours are not read in this layout; save it as a PNG file")
        # Pillow keeps the top byte of each colour. Told the other byte order, it keeps the rest.
        order = sys.byteorder[0].upper() if raw.endswith("N") else raw[-1]
        values = _unpacked(image, raw).astype(np.uint16) << 8
        with _opened(path) as again:
            values |= _unpacked(again, raw[:-1] + {"B": "L", "L": "B"}[order])
        bands = list(np.moveaxis(values, 2, 0))
        return bands[:3], bands[3] / np.float32(65535) if len(bands) > 3 else None
    if image.tile[0].codec_name == "libtiff":  # which has put the bytes in native order
        raw = re.sub(r"(16|32)B([SF])", r"\1N\2", raw)
    values = _unpacked(image, raw)
    if image.mode == "L":
        values = values.view(np.int8)
    elif image.mode == "I" and sample_format == _UNSIGNED:
        values = values.view(np.uint32)
    elif image.mode == "F" and not (np.abs(values) <= MAX_NUMBER / 4).all():
        raise ValueError("some of its pixels are NaN, infinite or absurdly large")
    return [_markers_drawn_in(values)], None


def _markers_drawn_in(values: NDArray[Any]) -> NDArray[Any]:
    """Padding and hot pixels sit at the end of a type's range, and would dwarf the signal.

    They stay the darkest or the brightest, by as much as all other pixels span.
    """
    is_marker = np.isin(values, _MARKERS)
    if values.dtype.kind == "f" or not is_marker.any() or is_marker.all():
        return values
    low, high = (float(end(values[~is_marker])) for end in (np.min, np.max))
    return values.astype(np.float32).clip(2 * low - high, 2 * high - low) if low < high else values


def _scaled(
    bands: list[NDArray[Any]], opacity: NDArray[Any] | None, schema: Schema
) -> NDArray[np.float32]:
    """An image beyond the run's range is not clipped, and keeps its signal too."""
    small = []
    for band in bands:
        shades = (band.astype(np.float32) - schema.black) / (schema.white - schema.black)
        shades = shades if opacity is None else 1 + (shades - 1) * opacity
        small.append(_resized(shades, schema.width, schema.height, Image.Resampling.BICUBIC))
    pixels = np.stack(small)
    if len(pixels) > schema.channels:
        return np.tensordot(_LUMA, pixels, 1)[None]
    return pixels.repeat(schema.channels // len(pixels), axis=0)


def _resized(
    band: NDArray[Any], width: int, height: int, method: Image.Resampling
) -> NDArray[np.float32]:
    floats = Image.fromarray(np.ascontiguousarray(band, np.float32))
    return np.asarray(floats.resize((width, height), method))


def _tag(image: ImageFile, number: int) -> int:
    """The first value of a TIFF tag whose default is 1."""
    return int(np.ravel(getattr(image, "tag_v2", {}).get(number, 1))[0])


def _raw_mode(image: ImageFile) -> str:
    """Pillow's name for the layout of the stored pixels. It is known until they are loaded."""
    arguments = image.tile[0].args if image.tile else None
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _unpacked(image: ImageFile, raw_mode: str) -> NDArray[Any]:
    """The upright pixels, taken to be stored in this layout."""
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)

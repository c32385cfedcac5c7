"""Short floats, entropy-coded. Each value keeps its exponent, so its error is relative to itself.

A value is divided by the piece's scale and by 2^64. That clears the top two bits of its exponent,
so that the sign, the other six and one bit of mantissa fill one byte. Further bytes carry further
bits. The first bytes of all values form one plane, the second bytes the next, and so on.
"""

import math
import struct
from functools import cache

import numpy as np
import zstandard

from trisafed.common.codecs.base import LONGEST_PIECE, Codec
from trisafed.common.errors import Refused
from trisafed.common.layout import Array

MOST_BITS = 23  # of mantissa: all that a float32 has

_HEAD = struct.Struct("<fB")  # the scale, and the bits of mantissa
_WINDOW = np.float32(2.0**64)
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-126, float(np.finfo(np.float32).max)
_NOT_FINITE = 0x7F  # as a first byte it would stand for 1.5 times the scale, which no value is
# The gain is in the Huffman stage, so the search for repeats is as slight as zstd allows. A
# negative level would skip that stage.
_ZSTD = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7
)


class Floating(Codec):
    def size(self, count: int, dtype: str) -> None:
        return None

    def encode(self, values: Array, rng: np.random.Generator) -> Array:
        """One bit of mantissa, rounded at random. The largest magnitude is exact."""
        start = rng.integers(LONGEST_PIECE)
        return _encode(values, 1, _noise()[start : start + len(values)], binary_scale=False)

    @np.errstate(all="ignore")
    def decode(self, data: Array, count: int, dtype: str) -> Array:
        scale, (first, *later) = _unpack(data, count)
        words = first.view(np.int8).astype(np.int32)
        for plane in later:
            words <<= 8
            words |= plane
        shift = 22 - 8 * len(later)
        if shift > 0:
            words <<= shift
        else:
            words >>= -shift
        words &= ~np.int32(3 << 29)  # the copies of the sign that lie in the exponent
        values: Array = words.view(np.float32)
        values *= _WINDOW
        values *= np.float32(scale)
        if (magnitudes := first & 0x7F).max() == _NOT_FINITE:
            values[magnitudes == _NOT_FINITE] = np.nan
        return values.astype(dtype, copy=False)


def encode_nearest(values: Array, bits: int) -> Array:
    """Round to the nearest number with `bits` of mantissa.

    The scale is a power of two, so a value decodes the same whichever others share its piece.
    """
    return _encode(values, bits, np.uint32(2 ** (MOST_BITS - bits) // 2), binary_scale=True)


@np.errstate(all="ignore")
def _encode(values: Array, bits: int, nudge: Array | np.uint32, binary_scale: bool) -> Array:
    """`nudge` is added to the mantissas before they are cut short."""
    values = values.astype(np.float32, copy=False)
    work = np.abs(values)
    words = work.view(np.uint32)
    # Floats without a sign order like their bits, and integer maxima are faster.
    scale, faults = float(words.max().view(np.float32)), None
    if not math.isfinite(scale):
        faults = ~np.isfinite(work)
        work[faults] = 0
        scale = float(work.max())
    scale = max(scale, _SMALLEST_SCALE)
    if binary_scale:
        scale = min(2.0 ** math.ceil(math.log2(scale)), _LARGEST_SCALE)
    work /= np.float32(scale)
    work *= 1 / _WINDOW
    words += nudge
    planes = _split(words, bits)
    planes[0] |= np.signbit(values).view(np.uint8) * np.uint8(0x80)
    if faults is not None:
        planes[0][faults] = _NOT_FINITE
    return _pack(scale, bits, planes)


def _plane_count(bits: int) -> int:
    return (bits + 14) // 8


def _split(words: Array, bits: int) -> list[Array]:
    """The planes, the highest first. It overwrites `words`."""
    count = _plane_count(bits)
    spare = 8 * count - 7 - bits  # in the last plane
    words >>= MOST_BITS - bits
    planes = [words.astype(np.uint8)]
    if spare:
        planes[0] *= np.uint8(2**spare)
    for shift in (8 - spare, 8, 8)[: count - 1]:
        words >>= shift
        planes.insert(0, words.astype(np.uint8))
    return planes


def _pack(scale: float, bits: int, planes: list[Array]) -> Array:
    # Threads may not share a zstd object, and a new one takes microseconds.
    stream = zstandard.ZstdCompressor(compression_params=_ZSTD).compressobj(sum(map(len, planes)))
    parts = [_HEAD.pack(scale, bits)]
    for plane in planes:
        # Ending the block gives each plane a Huffman table of its own.
        last = plane is planes[-1]
        end = zstandard.COMPRESSOBJ_FLUSH_FINISH if last else zstandard.COMPRESSOBJ_FLUSH_BLOCK
        parts += stream.compress(plane.data), stream.flush(end)
    return np.frombuffer(b"".join(parts), np.uint8)


def _unpack(data: Array, count: int) -> tuple[float, Array]:
    """The scale and the planes. Nothing is allocated at a size that the sender chose."""
    if len(data) <= _HEAD.size:
        raise Refused(f"wrong length: a float piece has only {len(data)} bytes")
    scale, bits = _HEAD.unpack_from(data.data)
    if not 1 <= bits <= MOST_BITS:
        raise Refused(f"a float piece has {bits} bits of mantissa, where 1 to {MOST_BITS} belong")
    if not 0 <= scale < math.inf:
        raise Refused(f"a float piece has the scale {scale}, which is negative or not finite")
    size, packed = count * _plane_count(bits), data[_HEAD.size :].data
    if len(data) > (most := size + size // 128 + 128):  # above zstd's own worst case
        raise Refused(f"wrong length: a float piece has {len(data)} bytes where {most} suffice")
    try:
        if zstandard.get_frame_parameters(packed).content_size != size:
            raise Refused(f"wrong length: a float piece's zstd frame must declare {size} bytes")
        planes = zstandard.ZstdDecompressor().decompress(packed, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise Refused(f"a float piece is not one valid zstd frame: {error}") from None
    if len(planes) != size:  # a frame of the kind that zstd skips declares a size and gives nothing
        raise Refused(f"wrong length: a float piece's zstd frame must hold {size} bytes")
    return scale, np.frombuffer(planes, np.uint8).reshape(-1, count)


@cache
def _noise() -> Array:
    """Read from a random offset: drawing it afresh costs more than the rest."""
    steps = 2 ** (MOST_BITS - 1)
    return np.random.default_rng(0).integers(steps, size=2 * LONGEST_PIECE, dtype=np.uint32)

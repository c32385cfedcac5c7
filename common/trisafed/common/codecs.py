"""Wire formats for one piece of a group. The .proto file specifies the bytes."""

from functools import cache
from typing import Protocol

import numpy as np

from trisafed.common.errors import Refused
from trisafed.common.layout import BLOCK, PIECE_BYTES, Array

_LONGEST_PIECE = PIECE_BYTES // 4


class Codec(Protocol):
    def size(self, count: int, dtype: str) -> int:
        """The bytes that `count` values take."""

    def encode(self, values: Array, rng: np.random.Generator) -> Array:
        """An array of bytes, which may be a view of `values`."""

    def decode(self, data: Array, count: int, dtype: str) -> Array:
        """The values in an array of bytes. The result may be a view of `data`."""


class Lossless:
    def size(self, count: int, dtype: str) -> int:
        return count * np.dtype(dtype).itemsize

    def encode(self, values: Array, rng: np.random.Generator) -> Array:
        return values.view(np.uint8)

    def decode(self, data: Array, count: int, dtype: str) -> Array:
        return data != 0 if dtype == "bool" else data.view(dtype)


class Rounded:
    """Small integers with a scale for each block, rounded at random so that errors cancel."""

    def __init__(self, bits: int) -> None:
        self._bits = bits
        self._largest = 2 ** (bits - 1) - 1
        self._block_bytes = 4 + BLOCK * bits // 8

    def size(self, count: int, dtype: str) -> int:
        return count // BLOCK * self._block_bytes

    @np.errstate(all="ignore")  # a NaN or infinity reaches the receiver in its block's scale
    def encode(self, values: Array, rng: np.random.Generator) -> Array:
        blocks = values.astype(np.float32, copy=False).reshape(-1, BLOCK)
        work = np.abs(blocks)
        # Floats without a sign order like their bits, and integer maxima are faster.
        scales = work.view(np.int32).max(axis=1).view(np.float32) / np.float32(self._largest)
        np.divide(blocks, np.maximum(scales, np.finfo(np.float32).tiny)[:, None], out=work)
        flat = work.reshape(-1)
        start = rng.integers(_LONGEST_PIECE)
        flat += _noise()[start : start + len(flat)]
        codes = np.floor(flat, out=flat).astype(np.int8)
        if self._bits == 4:
            low, high = (codes + 8).view(np.uint8).reshape(2, -1)
            codes = low + high * np.uint8(16)
        return np.concatenate((scales.view(np.uint8), codes.view(np.uint8)))

    @np.errstate(all="ignore")
    def decode(self, data: Array, count: int, dtype: str) -> Array:
        scale_bytes = count // BLOCK * 4
        scales, codes = data[:scale_bytes].view(np.float32), data[scale_bytes:]
        if self._bits == 4:
            codes = np.concatenate((codes & 15, codes // 16)) - np.uint8(8)
        blocks = codes.view(np.int8).astype(dtype).reshape(-1, BLOCK)
        blocks *= scales[:, None]
        return blocks.reshape(-1)


class TopK:
    """The largest twentieth of the values, each in one word with its position."""

    _POSITION = np.uint32(_LONGEST_PIECE - 1)  # the low 18 bits

    def size(self, count: int, dtype: str) -> int:
        return 4 * -(-count // 20)

    @np.errstate(all="ignore")
    def encode(self, values: Array, rng: np.random.Generator) -> Array:
        bits = values.astype(np.float32, copy=False).view(np.uint32)
        # Sorting words that hold the position is several times faster than an argpartition.
        words = bits & np.uint32(2**31 - _LONGEST_PIECE) | np.arange(len(bits), dtype=np.uint32)
        kept = self.size(len(bits), "") // 4
        words.partition(-kept)
        largest: Array = words[-kept:] | bits[words[-kept:] & self._POSITION] & np.uint32(2**31)
        return largest.view(np.uint8)

    @np.errstate(all="ignore")
    def decode(self, data: Array, count: int, dtype: str) -> Array:
        words = data.view(np.uint32)
        positions = words & self._POSITION
        if positions.max() >= count:
            raise Refused(f"a topk position lies beyond its piece of {count} values")
        values = np.zeros(count, dtype)
        values[positions] = (words & ~self._POSITION).view(np.float32)
        return values


@cache
def _noise() -> Array:
    """Uniform noise, read from a random offset: drawing it afresh costs more than the rest.

    It keeps clear of 0 and 1, so that float error never moves a whole number to the next.
    """
    return np.random.default_rng(0).uniform(1e-4, 1 - 1e-4, 2 * _LONGEST_PIECE).astype(np.float32)


CODECS: dict[str, Codec] = {
    "lossless": Lossless(),
    "int8": Rounded(8),
    "int4": Rounded(4),
    "topk": TopK(),
}


def codec_named(name: str) -> Codec:
    if name not in CODECS:
        raise Refused(f"unknown codec {name[:40]!r}; known are {', '.join(CODECS)}")
    return CODECS[name]


def decode_piece(codec: str, data: bytes | memoryview, piece: slice, dtype: str) -> Array:
    """Decode bytes that came from outside."""
    count = piece.stop - piece.start
    expected = codec_named(codec).size(count, dtype)
    if len(data) != expected:
        raise Refused(f"wrong length: a piece has {len(data)} bytes where {expected} belong")
    return CODECS[codec].decode(np.frombuffer(data, np.uint8), count, dtype)

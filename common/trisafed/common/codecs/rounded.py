"""Small integers with a scale for each block, rounded at random so that errors cancel."""

from functools import cache

import numpy as np

from trisafed.common.codecs.base import LONGEST_PIECE, Codec
from trisafed.common.layout import BLOCK, Array


class Rounded(Codec):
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
        start = rng.integers(LONGEST_PIECE)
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


@cache
def _noise() -> Array:
    """Uniform noise, read from a random offset: drawing it afresh costs more than the rest.

    It keeps clear of 0 and 1, so that float error never moves a whole number to the next.
    """
    return np.random.default_rng(0).uniform(1e-4, 1 - 1e-4, 2 * LONGEST_PIECE).astype(np.float32)

"""The largest twentieth of the values, each in one word with its position."""

import numpy as np

from trisafed.common.codecs.base import LONGEST_PIECE, Codec
from trisafed.common.errors import Refused
from trisafed.common.layout import Array


class TopK(Codec):
    is_sparse = True
    _POSITION = np.uint32(LONGEST_PIECE - 1)  # the low 18 bits

    def size(self, count: int, dtype: str) -> int:
        return 4 * -(-count // 20)

    @np.errstate(all="ignore")
    def encode(self, values: Array, rng: np.random.Generator) -> Array:
        bits = values.astype(np.float32, copy=False).view(np.uint32)
        # Sorting words that hold the position is several times faster than an argpartition.
        words = bits & np.uint32(2**31 - LONGEST_PIECE) | np.arange(len(bits), dtype=np.uint32)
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

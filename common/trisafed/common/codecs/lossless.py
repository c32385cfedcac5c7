"""The values as they lie in memory."""

import numpy as np

from trisafed.common.codecs.base import Codec
from trisafed.common.layout import Array


class Lossless(Codec):
    def size(self, count: int, dtype: str) -> int:
        return count * np.dtype(dtype).itemsize

    def encode(self, values: Array, rng: np.random.Generator) -> Array:
        return values.view(np.uint8)

    def decode(self, data: Array, count: int, dtype: str) -> Array:
        return data != 0 if dtype == "bool" else data.view(dtype)

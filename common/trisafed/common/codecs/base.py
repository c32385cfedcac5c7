"""What a wire format has to do."""

from typing import Protocol

import numpy as np

from trisafed.common.layout import PIECE_BYTES, Array

LONGEST_PIECE = PIECE_BYTES // 4  # in values, for the groups that may be rounded


class Codec(Protocol):
    # It leaves values out, which the client adds to its next update. So it carries only changes.
    is_sparse: bool = False

    def size(self, count: int, dtype: str) -> int | None:
        """The bytes that `count` values take. If that varies, None, and `decode` checks them."""

    def encode(self, values: Array, rng: np.random.Generator) -> Array:
        """An array of bytes, which may be a view of `values`."""

    def decode(self, data: Array, count: int, dtype: str) -> Array:
        """The values in an array of bytes. The result may be a view of `data`."""

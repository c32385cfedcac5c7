"""Wire formats for one piece of a group. The .proto file specifies the bytes."""

import numpy as np

from trisafed.common.codecs import floating, lossless, rounded, topk
from trisafed.common.codecs.base import Codec
from trisafed.common.errors import Refused
from trisafed.common.layout import Array

CODECS: dict[str, Codec] = {
    "lossless": lossless.Lossless(),
    "float": floating.Floating(),
    "int8": rounded.Rounded(8),
    "int4": rounded.Rounded(4),
    "topk": topk.TopK(),
}


def codec_named(name: str) -> Codec:
    if name not in CODECS:
        raise Refused(f"unknown codec {name[:40]!r}; known are {', '.join(CODECS)}")
    return CODECS[name]


def decode_piece(codec: str, data: bytes | memoryview, piece: slice, dtype: str) -> Array:
    """Decode bytes that came from outside."""
    count = piece.stop - piece.start
    expected = codec_named(codec).size(count, dtype)
    if expected is not None and len(data) != expected:
        raise Refused(f"wrong length: a piece has {len(data)} bytes where {expected} belong")
    return CODECS[codec].decode(np.frombuffer(data, np.uint8), count, dtype)

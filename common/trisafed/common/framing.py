"""Pieces inside ModelChunk and UpdateChunk messages.

The protobuf runtime copies a bytes field twice in each direction. For a message that is one piece
and nothing else, which is nearly all of a large model, these functions write and read the field's
prefix themselves. The bytes on the wire are ordinary protobuf.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from trisafed.common.errors import Refused
from trisafed.common.layout import PIECE_BYTES, Array
from trisafed.common.proto import federation_pb2 as pb

AnyMessage = TypeVar("AnyMessage", bound=Message)
Chunk = TypeVar("Chunk", pb.ModelChunk, pb.UpdateChunk)

_PIECES_TAG = 2 << 3 | 2  # field 2, length-delimited


def _prefix(length: int) -> bytes:
    prefix = bytearray([_PIECES_TAG])
    while length >= 128:
        length, low = divmod(length, 128)
        prefix.append(128 | low)
    return bytes([*prefix, length])


def frame(piece: Array) -> bytes:
    """A serialised chunk that holds one array of bytes."""
    return b"".join((_prefix(len(piece)), piece.data))


def chunks(frames: Iterable[bytes]) -> Iterator[bytes]:
    """Join small serialised chunks into fewer messages; protobuf merges what is concatenated."""
    batch: list[bytes] = []
    size = 0
    for data in frames:
        if batch and size + len(data) > PIECE_BYTES:
            yield b"".join(batch)
            batch, size = [], 0
        batch.append(data)
        size += len(data)
    yield b"".join(batch)


def parse(data: bytes, kind: type[AnyMessage]) -> AnyMessage:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise Refused(f"a message is not a valid {kind.__name__}") from None


def unframe(data: bytes, kind: type[Chunk]) -> tuple[Chunk, Sequence[bytes | memoryview]]:
    """The chunk, for its header, and its pieces."""
    # Lengths from 16 KiB to 2 MiB have a prefix of four bytes.
    if len(data) > 4 and len(prefix := _prefix(len(data) - 4)) == 4 and data.startswith(prefix):
        return kind(), [memoryview(data)[4:]]
    chunk = parse(data, kind)
    return chunk, chunk.pieces

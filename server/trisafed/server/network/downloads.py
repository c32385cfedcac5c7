"""Versions of the model as they go on the wire, encoded once for all who pull."""

import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from trisafed.common.codecs import CODECS, decode_piece
from trisafed.common.framing import chunks, frame, unframe
from trisafed.common.layout import Array, Role
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.tensors import frozen_stamp
from trisafed.server.learning.global_model import GlobalModel


@dataclass(frozen=True)
class _Encoded:
    part: pb.Part
    frames: Callable[[], Iterable[bytes]]


@dataclass(frozen=True)
class Edition:
    """One version. It never changes, so any thread may read it."""

    version: int
    parts: Sequence[_Encoded]

    def stream(self, held: Collection[bytes]) -> Iterator[bytes]:
        missing = [encoded for encoded in self.parts if encoded.part.stamp not in held]
        header = pb.ModelChunk.Header(version=self.version, parts=[m.part for m in missing])
        first = pb.ModelChunk(header=header).SerializeToString()
        return chunks(chain([first], *(encoded.frames() for encoded in missing)))


class Publisher:
    """Keeps the edition that clients train on up to date.

    Rounding the weights themselves would drown fine-tuning, which moves them by less than the
    rounding. So a rounded group is sent as a fixed anchor, once, and then as its offset from that
    anchor. The error is then in proportion to how far training has moved.
    """

    def __init__(self, model: GlobalModel, codec: str, version: int) -> None:
        self._model, self._codec = model, codec
        self._rng = np.random.default_rng(version)
        self._stamps: dict[int, bytes] = {}
        self._anchors: dict[int, _Encoded] = {}
        self._contents: dict[int, _Encoded] = {}
        for index, (group, array) in enumerate(zip(model.layout, model.weights, strict=True)):
            if group.role is Role.FROZEN:
                self._stamps[index] = frozen_stamp(index, [array])
                self._contents[index] = self._on_demand(index, array, self._stamps[index])
            elif group.roundable and codec != "lossless":
                pieces = (array[piece] for piece in group.pieces())
                self._anchors[index] = self._encode(index, pieces, "int8", pb.Part.ANCHOR, _stamp())
        self.publish(version, (i for i, g in enumerate(model.layout) if not g.role.is_constant))

    def publish(self, version: int, changed: Iterable[int]) -> None:
        for index in sorted(changed):
            stamp = self._stamps[index] = _stamp()
            if index in self._anchors:
                offsets = self._offsets(index)
                encoded = self._encode(index, offsets, self._codec, pb.Part.OFFSET, _stamp())
            else:
                array = self._model.weights[index]
                pieces = (array[piece] for piece in self._model.layout[index].pieces())
                encoded = self._encode(index, pieces, "lossless", pb.Part.WHOLE, stamp)
            self._contents[index] = encoded
        self.latest = Edition(version, [*self._anchors.values(), *self._contents.values()])

    def exact(self, version: int, weights: Sequence[Array]) -> Edition:
        """An edition of weights that nobody changes any more."""
        parts = []
        for index, stamp in self._stamps.items():
            # A client that already holds these very values need not fetch them again.
            same = self._model.layout[index].role is Role.FROZEN or (
                version == self.latest.version and index not in self._model.averages
            )
            parts.append(self._on_demand(index, weights[index], stamp if same else _stamp()))
        return Edition(version, parts)

    def _offsets(self, index: int) -> Iterator[Array]:
        group, array = self._model.layout[index], self._model.weights[index]
        for piece, framed in zip(group.pieces(), self._anchors[index].frames(), strict=True):
            _, (data,) = unframe(framed, pb.ModelChunk)
            anchor = decode_piece("int8", data, piece, group.dtype)
            yield np.subtract(array[piece], anchor, out=anchor)

    def _encode(
        self,
        index: int,
        pieces: Iterable[Array],
        codec: str,
        meaning: "pb.Part.Meaning.ValueType",
        stamp: bytes,
    ) -> _Encoded:
        frames = [frame(CODECS[codec].encode(values, self._rng)) for values in pieces]
        part = pb.Part(group=index, codec=codec, meaning=meaning, stamp=stamp)
        return _Encoded(part, lambda: frames)

    def _on_demand(self, index: int, array: Array, stamp: bytes) -> _Encoded:
        """For what is rarely pulled, and would otherwise lie in memory twice."""
        group = self._model.layout[index]
        return _Encoded(
            pb.Part(group=index, codec="lossless", stamp=stamp),
            lambda: (frame(CODECS["lossless"].encode(array[p], self._rng)) for p in group.pieces()),
        )


def _stamp() -> bytes:
    return secrets.token_bytes(8)

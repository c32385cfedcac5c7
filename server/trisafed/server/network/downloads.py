"""Versions of the model as they go on the wire, encoded once for all who pull."""

import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import chain

import numpy as np

from trisafed.common.codecs import CODECS, decode_piece
from trisafed.common.codecs.floating import encode_nearest
from trisafed.common.framing import chunks, frame, unframe
from trisafed.common.layout import BLOCK, Array, Group, Role, frozen_stamp
from trisafed.common.proto import federation_pb2 as pb
from trisafed.server.learning.global_model import GlobalModel
from trisafed.server.network.precision import Precision

_ANCHOR_BITS = 7
_PATCH_REACHES = (1, 8)  # how many changes of a group a client may be behind, for each patch
_DENSEST_PATCH = 0.5
_SURELY_DENSE = 0.6  # if this share of a sample has moved, no patch would be small enough
_SMALLEST_PATCHED = 2**17  # below this many values, looking for changes costs more than it saves


@dataclass(frozen=True)
class _Encoded:
    part: pb.Part
    frames: Callable[[], Iterable[bytes]]
    # Smaller ways to the same content, each with the stamps that it can start from.
    patches: Sequence[tuple[Set[bytes], "_Encoded"]] = ()

    def smallest_for(self, held: Set[bytes]) -> "_Encoded":
        return next((patch for bases, patch in self.patches if bases & held), self)


@dataclass(frozen=True)
class Edition:
    """One version. It never changes, so any thread may read it."""

    version: int
    parts: Sequence[_Encoded]

    def stream(self, held: Set[bytes]) -> Iterator[bytes]:
        missing = [whole.smallest_for(held) for whole in self.parts if whole.part.stamp not in held]
        header = pb.ModelChunk.Header(version=self.version, parts=[m.part for m in missing])
        first = pb.ModelChunk(header=header).SerializeToString()
        return chunks(chain([first], *(encoded.frames() for encoded in missing)))


class _Feed:
    """One group that training changes.

    Rounding the weights themselves would drown fine-tuning, which moves them by less than the
    rounding. So a rounded group is sent as a fixed anchor, once, and then as its offset from that
    anchor. The error is then in proportion to how far training has moved.
    """

    def __init__(self, index: int, group: Group, weights: Array, codec: str) -> None:
        self._index, self._group, self._weights = index, group, weights
        self._codec = codec if group.roundable else "lossless"
        self.anchor: _Encoded | None = None
        self._precision: Precision | None = None
        if self._codec != "lossless":
            coarse = "float" if self._codec == "float" else "int8"
            frames = self._encode(self._values(), coarse)
            part = pb.Part(group=index, codec=coarse, meaning=pb.Part.ANCHOR, stamp=_stamp())
            self.anchor = _Encoded(part, lambda: frames)
            if coarse == "float":
                self._precision = Precision(group, weights, self._decode(frames, coarse))
        self._earlier: deque[bytes] = deque(maxlen=max(_PATCH_REACHES))  # stamps, newest first
        self._ages = np.full(group.size // BLOCK, 255, np.uint8)  # changes that a block sat out
        self.content = self._whole(self._encode(self._values(), self._codec), _stamp())

    def refresh(self) -> None:
        if self._precision:
            self._precision.follow_step()
        frames, stamp = self._encode(self._values(), self._codec), _stamp()
        patches = []
        if self._group.roundable and self._group.size >= _SMALLEST_PATCHED:
            self._note_changes(frames)
            for reach in _PATCH_REACHES:
                if (changed := self._ages < reach).mean() <= _DENSEST_PATCH:
                    bases = set(list(self._earlier)[:reach])
                    patches.append((bases, self._patch(frames, changed, stamp)))
        self.content = self._whole(frames, stamp, patches)

    def _values(self) -> Iterable[Array]:
        pieces = (self._weights[piece] for piece in self._group.pieces())
        if self.anchor is None:
            return pieces
        anchors = self._decode(self.anchor.frames(), self.anchor.part.codec)
        return (np.subtract(own, base, out=base) for own, base in zip(pieces, anchors, strict=True))

    def _encode(self, pieces: Iterable[Array], codec: str) -> list[bytes]:
        if codec == "float":
            bits = self._precision.bits if self._precision else _ANCHOR_BITS
            return [frame(encode_nearest(values, bits)) for values in pieces]
        # The same rounding each time, so that what has not changed is encoded the same.
        rng = np.random.default_rng([self._index, self.anchor is None])
        return [frame(CODECS[codec].encode(values, rng)) for values in pieces]

    def _decode(self, frames: Iterable[bytes], codec: str) -> Iterator[Array]:
        for piece, framed in zip(self._group.pieces(), frames, strict=True):
            _, (data,) = unframe(framed, pb.ModelChunk)
            yield decode_piece(codec, data, piece, self._group.dtype)

    def _note_changes(self, frames: Sequence[bytes]) -> None:
        changed = self._changed_blocks(frames)
        self._ages = np.where(changed, np.uint8(0), np.minimum(self._ages, 254) + np.uint8(1))
        self._earlier.appendleft(self.content.part.stamp)

    def _changed_blocks(self, frames: Sequence[bytes]) -> Array:
        if self._precision and self._precision.moved_share > _SURELY_DENSE:
            return np.ones(len(self._ages), bool)  # spares decoding both versions
        old, new = (self._decode(some, self._codec) for some in (self.content.frames(), frames))
        differences = (a != b for a, b in zip(old, new, strict=True))
        return np.concatenate([some.reshape(-1, BLOCK).any(axis=1) for some in differences])

    def _patch(self, frames: Sequence[bytes], changed: Array, stamp: bytes) -> _Encoded:
        pieces = zip(self._group.pieces(), self._decode(frames, self._codec), strict=True)
        selected = (
            values.reshape(-1, BLOCK)[changed[piece.start // BLOCK : piece.stop // BLOCK]].ravel()
            for piece, values in pieces
        )
        patch = self._whole(self._encode(filter(len, selected), self._codec), stamp)
        patch.part.blocks = np.packbits(changed).tobytes()
        return patch

    def _whole(
        self, frames: list[bytes], stamp: bytes, patches: Sequence[tuple[Set[bytes], _Encoded]] = ()
    ) -> _Encoded:
        meaning = pb.Part.OFFSET if self.anchor else pb.Part.WHOLE
        part = pb.Part(group=self._index, codec=self._codec, meaning=meaning, stamp=stamp)
        return _Encoded(part, lambda: frames, patches)


class Publisher:
    """Keeps the edition that clients train on up to date."""

    def __init__(self, model: GlobalModel, codec: str, version: int) -> None:
        self._model = model
        self._frozen: list[_Encoded] = []
        self._feeds: dict[int, _Feed] = {}
        for index, (group, array) in enumerate(zip(model.layout, model.weights, strict=True)):
            if group.role is Role.FROZEN:
                self._frozen.append(self._on_demand(index, array, frozen_stamp(index, [array])))
            elif group.role is not Role.LOCAL:
                self._feeds[index] = _Feed(index, group, array, codec)
        self.publish(version, ())

    def publish(self, version: int, changed: Iterable[int]) -> None:
        for index in changed:
            self._feeds[index].refresh()
        parts = (part for feed in self._feeds.values() for part in (feed.anchor, feed.content))
        self.latest = Edition(version, [*self._frozen, *filter(None, parts)])

    def exact(self, version: int, weights: Sequence[Array]) -> Edition:
        """An edition of weights that nobody changes any more."""
        parts = list(self._frozen)
        for index, feed in self._feeds.items():
            # What clients train on may be these very values, and some hold it already.
            same = version == self.latest.version and index not in self._model.averages
            reusable = same and feed.anchor is None
            parts.append(
                feed.content if reusable else self._on_demand(index, weights[index], _stamp())
            )
        return Edition(version, parts)

    def _on_demand(self, index: int, array: Array, stamp: bytes) -> _Encoded:
        """For what is rarely pulled, and would otherwise lie in memory twice."""
        group = self._model.layout[index]
        return _Encoded(
            pb.Part(group=index, codec="lossless", stamp=stamp),
            lambda: (frame(array[piece].view(np.uint8)) for piece in group.pieces()),
        )


def _stamp() -> bytes:
    return secrets.token_bytes(8)

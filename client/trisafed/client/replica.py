"""The device's copy of the global model, as it was last downloaded."""

import threading
from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np
from torch import Tensor

from trisafed.client.binding import Binding
from trisafed.common.codecs import decode_piece
from trisafed.common.framing import unframe
from trisafed.common.layout import BLOCK, Array, Role
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.tensors import shaped_view

_NARROW = ("float16", "bfloat16", "complex32", "float8")


class Replica:
    def __init__(self, binding: Binding) -> None:
        self._binding, self._layout = binding, binding.layout
        self.version = 0
        self.arrays: dict[int, Array] = {}  # frozen groups only until they are loaded
        self._holds_final = False
        self._lock = threading.Lock()  # the final model arrives on another thread
        self._anchors: dict[int, tuple[str, list[bytes]]] = {}
        # By group, and whether of its anchor.
        self._stamps = {(index, False): stamp for index, stamp in binding.frozen_stamps().items()}
        self._narrow = {
            index
            for index, group in enumerate(self._layout)
            if any(slot.tensor.dtype.startswith(_NARROW) for slot in group.slots)
        }

    def holds(self, stamp: bytes) -> bool:
        return stamp in list(self._stamps.values())

    def fetch(
        self, pull: Callable[[bytes], Iterator[bytes]], exact_round: int | None, final: bool
    ) -> None:
        """Download what is new. The model is untouched, so a broken download harms nothing."""
        with self._lock:
            if self._holds_final:
                return
            request = pb.PullRequest(exact_round=exact_round, held=self._stamps.values())
            replies = pull(request.SerializeToString())
            chunk, first = unframe(next(replies), pb.ModelChunk)
            later = (piece for data in replies for piece in unframe(data, pb.ModelChunk)[1])
            pieces = chain(first, later)
            for part in chunk.header.parts:
                key = part.group, part.meaning == pb.Part.ANCHOR
                self._stamps.pop(key, None)
                self._receive(part, pieces)
                self._stamps[key] = part.stamp
            next(pieces, None)  # reading to the end spares the server a cancellation
            self.version, self._holds_final = chunk.header.version, final

    def _receive(self, part: pb.Part, pieces: Iterator[bytes | memoryview]) -> None:
        index, group = part.group, self._layout[part.group]
        if part.meaning == pb.Part.ANCHOR:
            self._anchors[index] = part.codec, [bytes(next(pieces)) for _ in group.pieces()]
            return
        if index not in self.arrays:
            self.arrays[index] = group.zeros()
        marks = np.unpackbits(np.frombuffer(part.blocks, np.uint8)).view(bool)
        for number, piece in enumerate(group.pieces()):
            target = self.arrays[index][piece]
            changed = marks[piece.start // BLOCK : piece.stop // BLOCK] if part.blocks else None
            count = len(target) if changed is None else BLOCK * np.count_nonzero(changed)
            if not count:
                continue
            values = decode_piece(part.codec, next(pieces), slice(0, count), group.dtype)
            if part.meaning == pb.Part.OFFSET:
                codec, anchors = self._anchors[index]
                anchor = decode_piece(codec, anchors[number], piece, group.dtype)
                base = anchor if changed is None else anchor.reshape(-1, BLOCK)[changed].ravel()
                values = np.add(values, base, out=base)  # `values` may be a view of the message
            if changed is None:
                target[:] = values
            else:
                target.reshape(-1, BLOCK)[changed] = values.reshape(-1, BLOCK)

    def load(self) -> None:
        """Put the downloaded weights in the model, undoing whatever training has done to it."""
        with self._lock:
            self._binding.refresh()
            for index, array in list(self.arrays.items()):
                self._binding.write(index, array)
                if self._layout[index].role is Role.FROZEN:
                    del self.arrays[index]
                elif index in self._narrow:
                    # Changes count from what the model holds, or its rounding would be one.
                    for piece, values in self._binding.read(index):
                        array[piece] = values
            self._binding.hand_back()

    def pulled(self) -> list[tuple[Tensor, Tensor]]:
        """Each trained parameter, beside its global value on the same device."""
        self._binding.refresh()
        return [
            (tensor, shaped_view(self.arrays[index], slot).to(tensor.device, tensor.dtype))
            for index, group in enumerate(self._layout)
            if group.role is Role.TRAINED
            for slot, tensor in zip(group.slots, self._binding.tensors[index], strict=True)
        ]

"""The device's copy of the global model: downloads go in, and updates are measured from it."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from trisafed.common.codecs import codec_named, decode_piece
from trisafed.common.errors import TrisaFedError
from trisafed.common.framing import frame, unframe
from trisafed.common.layout import BLOCK, Array, Layout, Role, plain_name
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.tensors import (
    frozen_stamp,
    read_group,
    read_pieces,
    shaped_view,
    tensors_by_group,
    write_group,
)

log = logging.getLogger("trisafed")

_NARROW = ("float16", "bfloat16", "complex32", "float8")


class Replica:
    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self._model, self._layout = model, layout
        self.version = 0
        self._holds_final = False
        self._lock = threading.Lock()  # the final model arrives on another thread
        self._rng = np.random.default_rng()
        self._arrays: dict[int, Array] = {}  # frozen groups only until they are loaded
        self._anchors: dict[int, tuple[str, list[bytes]]] = {}
        self._residuals: dict[int, Array] = {}  # what topk has left out so far
        self._sparse_update: list[bytes] | None = None
        self._stamps: dict[tuple[int, bool], bytes] = {}  # by group, and whether of its anchor
        self._frozen_checked = False
        for index, (group, tensors) in enumerate(zip(layout, self._tensors(), strict=True)):
            if group.role is Role.FROZEN:
                self._stamps[index, False] = self._frozen_stamp(index, tensors)
            elif group.role is Role.TRAINED and not all(t.requires_grad for t in tensors):
                name = next(
                    s.tensor.name
                    for s, t in zip(group.slots, tensors, strict=True)
                    if not t.requires_grad
                )
                log.warning(
                    "'%s' is frozen here but not in the server's model, so it will travel", name
                )

    def _frozen_stamp(self, index: int, tensors: Sequence[Tensor]) -> bytes:
        pieces = read_pieces(self._layout[index], tensors)
        return frozen_stamp(index, (values for _, values in pieces))

    def _tensors(self) -> list[list[Tensor]]:
        # Looked up each time, since modules replace their buffers and users move models.
        return tensors_by_group(self._layout, self._model.state_dict(keep_vars=True))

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
        if index not in self._arrays:
            self._arrays[index] = group.zeros()
        marks = np.unpackbits(np.frombuffer(part.blocks, np.uint8)).view(bool)
        for number, piece in enumerate(group.pieces()):
            target = self._arrays[index][piece]
            changed = marks[piece.start // BLOCK : piece.stop // BLOCK] if part.blocks else None
            count = len(target) if changed is None else BLOCK * np.count_nonzero(changed)
            if not count:
                continue
            values = decode_piece(part.codec, next(pieces), slice(0, count), group.dtype)
            if part.meaning == pb.Part.OFFSET:
                codec, anchors = self._anchors[index]
                anchor = decode_piece(codec, anchors[number], piece, group.dtype)
                values += anchor if changed is None else anchor.reshape(-1, BLOCK)[changed].ravel()
            if changed is None:
                target[:] = values
            else:
                target.reshape(-1, BLOCK)[changed] = values.reshape(-1, BLOCK)

    def load(self) -> None:
        """Put the downloaded weights in the model, undoing whatever training has done to it."""
        with self._lock:
            self._sparse_update = None
            tensors = self._tensors()
            for index, array in list(self._arrays.items()):
                group = self._layout[index]
                write_group(group, array, tensors[index])
                if group.role is Role.FROZEN:
                    del self._arrays[index]
                elif any(slot.tensor.dtype.startswith(_NARROW) for slot in group.slots):
                    # Changes count from what the model holds, or its rounding would be one.
                    self._arrays[index] = read_group(group, tensors[index])

    def parts(self, task: pb.Task) -> list[pb.Part]:
        """What an update for this task carries."""
        parts = []
        for index, (group, tensors) in enumerate(zip(self._layout, self._tensors(), strict=True)):
            if index in task.groups:
                parts.append(
                    pb.Part(group=index, codec=task.codec if group.roundable else "lossless")
                )
            elif group.role is Role.FROZEN:
                self._require_still_frozen(index, tensors)
            elif group.role in (Role.STATISTIC, Role.COUNTER) and self._has_changed(index, tensors):
                parts.append(pb.Part(group=index, codec="lossless"))
        self._frozen_checked = True
        return parts

    def _require_still_frozen(self, index: int, tensors: Sequence[Tensor]) -> None:
        slots = self._layout[index].slots
        for slot, tensor in zip(slots, tensors, strict=True):
            if tensor.requires_grad:
                raise TrisaFedError(
                    f"'{slot.tensor.name}' is frozen in this run, so training it has no effect;"
                    " it must need gradients in the server's model from the start"
                )
        # Once is enough to find a loop that changes them, and a large backbone is slow to hash.
        if (
            not self._frozen_checked
            and self._frozen_stamp(index, tensors) != self._stamps[index, False]
        ):
            raise TrisaFedError(
                f"the loop changed '{slots[0].tensor.name}' or a frozen parameter near it, and such"
                " changes never travel; make it a buffer, or name it in layers.local"
            )

    def _has_changed(self, index: int, tensors: Sequence[Tensor]) -> bool:
        return any(
            not np.array_equal(values.view(np.uint8), self._arrays[index][piece].view(np.uint8))
            for piece, values in read_pieces(self._layout[index], tensors)
        )

    def encode(self, parts: Sequence[pb.Part], send_values: bool) -> Iterable[bytes]:
        """The update's pieces, framed. It may be called again for a retry."""
        if all(part.codec != "topk" for part in parts):
            return self._frames(parts, send_values)  # one piece in memory at a time
        if self._sparse_update is None:  # it is small, and encoding it moves the residuals on
            self._sparse_update = list(self._frames(parts, send_values))
        return self._sparse_update

    def forget_residuals(self) -> None:
        """After a refusal, what the update left out is no better than what it sent."""
        self._residuals.clear()

    def _frames(self, parts: Sequence[pb.Part], send_values: bool) -> Iterator[bytes]:
        tensors = self._tensors()
        for part in parts:
            for piece, values in read_pieces(self._layout[part.group], tensors[part.group]):
                yield frame(self._encode_piece(part, piece, values, send_values))

    @np.errstate(all="ignore")  # the server names what is not finite
    def _encode_piece(self, part: pb.Part, piece: slice, values: Array, send_values: bool) -> Array:
        group, codec = self._layout[part.group], codec_named(part.codec)
        if group.role is Role.TRAINED and not send_values:
            values -= self._arrays[part.group][piece]
        if part.codec != "topk":
            return codec.encode(values, self._rng)
        if part.group not in self._residuals:
            self._residuals[part.group] = group.zeros()
        residual = self._residuals[part.group][piece]
        residual += values
        data = codec.encode(residual, self._rng)
        residual -= codec.decode(data, len(residual), group.dtype)
        return data

    def pulled(self) -> list[tuple[Tensor, Tensor]]:
        """Each trained parameter, beside its global value on the same device."""
        return [
            (tensor, shaped_view(self._arrays[index], slot).to(tensor.device, tensor.dtype))
            for index, (group, tensors) in enumerate(
                zip(self._layout, self._tensors(), strict=True)
            )
            if group.role is Role.TRAINED
            for slot, tensor in zip(group.slots, tensors, strict=True)
        ]

    def _local(self) -> dict[str, Tensor]:
        if all(group.role is not Role.LOCAL for group in self._layout):
            return {}
        return {
            plain_name(slot.tensor.name): tensor
            for group, tensors in zip(self._layout, self._tensors(), strict=True)
            if group.role is Role.LOCAL
            for slot, tensor in zip(group.slots, tensors, strict=True)
        }

    def local_layers(self) -> dict[str, Tensor]:
        return {name: t.detach().cpu().contiguous().clone() for name, t in self._local().items()}

    @torch.no_grad()
    def restore_local_layers(self, saved: dict[str, Tensor]) -> None:
        for name, tensor in self._local().items():
            if name in saved and saved[name].shape == tensor.shape:
                tensor.copy_(saved[name])

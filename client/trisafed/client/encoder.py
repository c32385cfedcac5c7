"""What training did to the model, as an update."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from trisafed.client.binding import Binding
from trisafed.client.replica import Replica
from trisafed.client.statistics import Census
from trisafed.common.codecs import codec_named
from trisafed.common.errors import TrisaFedError
from trisafed.common.framing import chunks, frame
from trisafed.common.layout import Array, Role
from trisafed.common.proto import federation_pb2 as pb


class Encoder:
    def __init__(self, binding: Binding, replica: Replica, seed: int | None = None) -> None:
        self._binding, self._replica, self._layout = binding, replica, binding.layout
        self._rng = np.random.default_rng(seed)
        self.residuals: dict[int, Array] = {}  # what a sparse codec has left out so far
        self._sparse_update: list[bytes] | None = None
        self._sends_values = self._frozen_checked = False

    def begin(
        self, task: pb.Task, census: Census, examples: int, metrics: dict[str, float]
    ) -> pb.UpdateChunk.Header:
        """Start on the update for a task."""
        self._binding.refresh()
        self._require_still_frozen()
        self._sparse_update, self._sends_values = None, task.send_values
        parts = [
            pb.Part(group=index, codec=task.codec if group.roundable else "lossless")
            for index, group in enumerate(self._layout)
            if index in task.groups
            or (group.role in (Role.STATISTIC, Role.COUNTER) and self._has_changed(index))
        ]
        return pb.UpdateChunk.Header(
            task=task.id,
            version=self._replica.version,
            examples=examples,
            entropy=census.entropy,
            labels=len(census.counts) if census.counts else None,
            metrics=metrics,
            parts=parts,
        )

    def has_trained(self, local_before: Mapping[str, Tensor]) -> bool:
        """Whether the task changed any weight. Running statistics change without training."""
        trained = (index for index, group in enumerate(self._layout) if group.role is Role.TRAINED)
        return any(map(self._has_changed, trained)) or any(
            tensor.requires_grad and not torch.equal(tensor.cpu(), local_before[name])
            for name, tensor in self._binding.named(Role.LOCAL).items()
        )

    def chunks(self, header: pb.UpdateChunk.Header, header_alone: bool = False) -> Iterator[bytes]:
        """The update's messages. It may be called again for a retry."""
        first = pb.UpdateChunk(header=header).SerializeToString()
        frames: Iterable[bytes] = self._frames(header.parts)  # one piece in memory at a time
        if any(codec_named(part.codec).is_sparse for part in header.parts):
            # It is small, and encoding it moves the residuals on.
            frames = self._sparse_update = self._sparse_update or list(frames)
        return chain([first], chunks(frames)) if header_alone else chunks(chain([first], frames))

    def _require_still_frozen(self) -> None:
        for name, tensor in self._binding.named(Role.FROZEN).items():
            if tensor.requires_grad:
                raise TrisaFedError(
                    f"'{name}' is frozen in this run, so training it has no effect;"
                    " it must need gradients in the server's model from the start"
                )
        if self._frozen_checked:
            return  # once finds a loop that changes them, and a large backbone is slow to hash
        for index, stamp in self._binding.frozen_stamps().items():
            if not self._replica.holds(stamp):
                raise TrisaFedError(
                    f"the loop changed '{self._layout[index].name_at(0)}' or a frozen parameter"
                    " near it, and such changes never travel; make it a buffer, or name it in"
                    " layers.local"
                )
        self._frozen_checked = True

    def _has_changed(self, index: int) -> bool:
        pulled = self._replica.arrays[index]
        return any(
            not np.array_equal(values.view(np.uint8), pulled[piece].view(np.uint8))
            for piece, values in self._binding.read(index)
        )

    def _frames(self, parts: Sequence[pb.Part]) -> Iterator[bytes]:
        for part in parts:
            for piece, values in self._binding.read(part.group):
                yield frame(self._encode(part, piece, values))

    @np.errstate(all="ignore")  # the server names what is not finite
    def _encode(self, part: pb.Part, piece: slice, values: Array) -> Array:
        group, codec = self._layout[part.group], codec_named(part.codec)
        if group.role is Role.TRAINED and not self._sends_values:
            values -= self._replica.arrays[part.group][piece]
        if not codec.is_sparse:
            return codec.encode(values, self._rng)
        if part.group not in self.residuals:
            self.residuals[part.group] = group.zeros()
        residual = self.residuals[part.group][piece]
        residual += values
        data = codec.encode(residual, self._rng)
        residual -= codec.decode(data, len(residual), group.dtype)
        return data

"""What training did to the model, as an update."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from trisafed.client.binding import Binding
from trisafed.client.replica import Replica
from trisafed.common.codecs import codec_named
from trisafed.common.errors import TrisaFedError
from trisafed.common.framing import frame
from trisafed.common.layout import Array, Role
from trisafed.common.proto import federation_pb2 as pb


class Encoder:
    def __init__(self, binding: Binding, replica: Replica) -> None:
        self._binding, self._replica, self._layout = binding, replica, binding.layout
        self._rng = np.random.default_rng()
        self._residuals: dict[int, Array] = {}  # what topk has left out so far
        self._sparse_update: list[bytes] | None = None
        self._frozen_checked = False

    def begin(self, task: pb.Task) -> list[pb.Part]:
        """Start on the update for a task. Returns what it carries."""
        self._binding.refresh()
        self._require_still_frozen()
        self._sparse_update = None
        return [
            pb.Part(group=index, codec=task.codec if group.roundable else "lossless")
            for index, group in enumerate(self._layout)
            if index in task.groups
            or (group.role in (Role.STATISTIC, Role.COUNTER) and self._has_changed(index))
        ]

    def frames(self, parts: Sequence[pb.Part], send_values: bool) -> Iterable[bytes]:
        """The update's pieces. It may be called again for a retry."""
        if all(part.codec != "topk" for part in parts):
            return self._frames(parts, send_values)  # one piece in memory at a time
        if self._sparse_update is None:  # it is small, and encoding it moves the residuals on
            self._sparse_update = list(self._frames(parts, send_values))
        return self._sparse_update

    def forget_residuals(self) -> None:
        """After a refusal, what the update left out is no better than what it sent."""
        self._residuals.clear()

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

    def _frames(self, parts: Sequence[pb.Part], send_values: bool) -> Iterator[bytes]:
        for part in parts:
            for piece, values in self._binding.read(part.group):
                yield frame(self._encode(part, piece, values, send_values))

    @np.errstate(all="ignore")  # the server names what is not finite
    def _encode(self, part: pb.Part, piece: slice, values: Array, send_values: bool) -> Array:
        group, codec = self._layout[part.group], codec_named(part.codec)
        if group.role is Role.TRAINED and not send_values:
            values -= self._replica.arrays[part.group][piece]
        if part.codec != "topk":
            return codec.encode(values, self._rng)
        if part.group not in self._residuals:
            self._residuals[part.group] = group.zeros()
        residual = self._residuals[part.group][piece]
        residual += values
        data = codec.encode(residual, self._rng)
        residual -= codec.decode(data, len(residual), group.dtype)
        return data

"""The server's side of a simulation: its rules and its model, with memory in place of a disk."""

import io
from collections.abc import Sequence
from dataclasses import replace

from trisafed.common.framing import unframe
from trisafed.common.layout import Array, Layout, Role
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.settings import Settings
from trisafed.server.learning.global_model import GlobalModel
from trisafed.server.learning.uploads import Inspection
from trisafed.server.network.downloads import Publisher
from trisafed.server.network.messages import update_from_proto
from trisafed.server.rules.facts import Fact, RoundClosed
from trisafed.server.rules.privacy import federation_for
from trisafed.server.rules.state import State


class Hub:
    def __init__(self, layout: Layout, weights: list[Array], settings: Settings) -> None:
        self.state = State()
        self.model = GlobalModel(layout, weights, settings)
        self.rules = federation_for(settings, self.state, layout, self.model.norm())
        self.publisher = Publisher(self.model, settings.wire.download, 0)
        parts = (encoded.part for encoded in self.publisher.latest.parts)
        self.frozen_stamps = frozenset(
            part.stamp for part in parts if layout[part.group].role is Role.FROZEN
        )
        self._uploads: dict[str, bytes] = {}

    def accept(self, name: str, chunks: Sequence[bytes], now: float) -> None:
        """Raises what the real server would refuse it with."""
        messages = [unframe(data, pb.UpdateChunk) for data in chunks]
        update, model = update_from_proto(messages[0][0].header, name), self.model
        pieces = [piece for _, some in messages for piece in some]
        inspection = Inspection(model.layout, update.parts, model.weights, model.holds_values)
        inspection.take(pieces)
        data = b"".join(pieces)
        update = replace(
            inspection.measured(update), file=str(update.task), bytes=len(data), at=now
        )
        self.rules.check(update)
        self._uploads[update.file] = data
        self.rules.apply(self.rules.as_stored(update))

    def apply(self, fact: Fact) -> None:
        if isinstance(fact, RoundClosed):
            updates = [update for _, update in self.state.buffer]
            changed = self.model.step(fact, updates, lambda name: io.BytesIO(self._uploads[name]))
            self.publisher.publish(fact.round, changed)
            self._uploads.clear()
        self.rules.apply(fact)

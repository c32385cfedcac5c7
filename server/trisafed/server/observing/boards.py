"""A run's curves as a TensorBoard event file, which says itself how far it has got."""

import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from trisafed.common.errors import TrisaFedError
from trisafed.common.plugins import missing_extra
from trisafed.server.observing.record import PAGE, SOURCES, Json, read, summarize

try:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter
except ImportError:
    raise missing_extra("tensorboard", "writing TensorBoard curves") from None

_FIGURES = ("updates", "staleness", "step", "bytes_up", "bytes_down", "epsilon")


class Board:
    """Each run has a folder of its own in `logs`, and one file, which every start carries on."""

    def __init__(self, state: Path, logs: Path) -> None:
        self._state = state
        with read(state) as record:
            self.folder = logs / f"{state.resolve().name}-{record.run[:8]}"
            self._last_round, seconds = record.round, record.last.get("seconds", 0)
        self._began = time.time() - seconds
        self._written: dict[str, int] | None = None  # the last step of rounds and of each source
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.folder / "writer.lock", thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise TrisaFedError(f"another process is writing to {self.folder}") from None

    def close(self) -> None:
        self._lock.release()

    def catch_up(self) -> None:
        with (self.folder / "events.out.tfevents.0.trisafed").open("a+b") as file:
            # It is unknown while we write, since a failed write may leave half an event.
            written, self._written = self._written or self._resume(file), None
            writer = RecordWriter(file)
            if not file.seek(0, 2):
                first = Event(wall_time=self._began, file_version="brain.Event:2")
                writer.write(first.SerializeToString())
            while events := list(self._unwritten(written)):
                for event in events:
                    writer.write(event.SerializeToString())
        self._written = written

    def _resume(self, file: BinaryIO) -> dict[str, int]:
        nothing = dict.fromkeys(("round", *SOURCES), -1)
        written, whole = dict(nothing), file.seek(0)
        # An event is its length, a checksum, its bytes, and another checksum.
        while len(header := file.read(12)) == 12:
            (length,) = struct.unpack_from("<Q", header)
            if not 0 < length < 2**24 or len(data := file.read(length + 4)) < length + 4:
                break
            event, whole = Event.FromString(data[:length]), file.tell()
            if event.summary.value:
                written[event.summary.value[0].tag.partition("/")[0]] = event.step
            else:
                self._began = event.wall_time
        if written["round"] > self._last_round:  # the run was restored from a backup
            written, whole = nothing, 0
        file.truncate(whole)
        return written

    def _unwritten(self, written: dict[str, int]) -> Iterator[Any]:
        with read(self._state) as record:
            self._last_round, budget = record.round, record.setting("privacy.epsilon")
            for row in map(summarize, record.rounds(written["round"], PAGE)):
                figures = {key: row[key] for key in _FIGURES} | {"epsilon_budget": budget}
                written["round"] = row["round"]
                yield self._event(row, {"round": figures, "training": row["metrics"]})
            for source in SOURCES:
                for score in record.scores(source, written[source], PAGE):
                    written[source] = score["round"]
                    if score["metrics"]:
                        yield self._event(score, {source: score["metrics"]})

    def _event(self, row: Json, sections: Mapping[str, Json]) -> Any:
        event = Event(wall_time=self._began + row["seconds"], step=row["round"])
        for section, values in sections.items():
            for name, value in values.items():
                if value is not None:
                    event.summary.value.add(tag=f"{section}/{name}", simple_value=value)
        return event

"""The work that every system does, and the record that its clients keep. It needs numpy alone."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

STEP = 0.001


def _resnet18() -> list[tuple[int, ...]]:
    shapes: list[tuple[int, ...]] = [(64, 3, 7, 7), (64,), (64,)]
    inputs = 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        convolutions = [(width, inputs, 3, 3), (width, width, 3, 3)]
        convolutions += [(width, inputs, 1, 1)] if width != inputs else []
        shapes += [shape for weight in convolutions for shape in (weight, (width,), (width,))]
        inputs = width
    return [*shapes, (10, 512), (10,)]


SHAPES = {
    "small": [(16, 1, 3, 3), (16,), (32, 16, 3, 3), (32,), (64, 1568), (64,), (10, 64), (10,)],
    "medium": [shape for _ in range(9) for shape in ((500, 333), (500,))],
    "large": _resnet18(),
    "huge": [(4096, 4096)] * 30,
    "tiny-tensors": [(51,)] * 2000,
    "few-tensors": [(1700,)] * 60,
}


@dataclass(frozen=True)
class Work:
    model: str
    clients: int
    rounds: int
    folder: str
    host: str
    port: int

    @classmethod
    def from_environment(cls) -> "Work":
        return cls(**json.loads(os.environ["EXCHANGE_WORK"]))

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    def initial(self):
        """The model, one array at a time."""
        for seed, shape in enumerate(SHAPES[self.model]):
            array = np.random.default_rng(seed).standard_normal(shape, np.float32)
            array *= 0.05
            yield array

    def train(self, client: int, round_number: int, arrays: list[np.ndarray]) -> None:
        """A client's whole task, in place. `round_number` counts from 1."""
        record = {"round": round_number, "time": time.time(), "bytes": _bytes_on_interfaces()}
        if client == 0 and round_number == self.rounds:
            moved = STEP * (round_number - 1)
            pairs = zip(arrays, self.initial(), strict=True)
            record["error"] = (
                max(float(np.abs(got - start - moved).max()) for got, start in pairs) / moved
            )
        with (Path(self.folder) / f"client-{client}.jsonl").open("a") as file:
            print(json.dumps(record), file=file)
        for array in arrays:
            array += STEP


def _bytes_on_interfaces() -> int:
    """All traffic on loopback, or this client's own if it has a link to itself."""
    rows = [
        line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines()
    ]
    counts = {row[0]: (int(row[1]), int(row[9])) for row in rows[2:]}
    return sum(counts["shaped"]) if "shaped" in counts else counts["lo"][0]

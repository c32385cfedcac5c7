"""The work that every system does, and the record that its clients keep. It needs numpy alone."""

import json
import math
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


def initial(model: str):
    """The model, one array at a time."""
    for seed, shape in enumerate(SHAPES[model]):
        array = np.random.default_rng(seed).standard_normal(shape, np.float32)
        array *= 0.05
        yield array


def model_mib(model: str) -> float:
    return 4 * sum(map(math.prod, SHAPES[model])) / 2**20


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
        return initial(self.model)

    def announce(self, role: str | int) -> None:
        """Say which process plays this role, and what it holds before it has built a model."""
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        record = {"pid": os.getpid(), "mib": pages * os.sysconf("SC_PAGE_SIZE") / 2**20}
        draft = Path(self.folder) / f"{role}.draft"
        draft.write_text(json.dumps(record))
        draft.replace(draft.with_suffix(".json"))

    def train(self, client: int, round_number: int, arrays: list[np.ndarray]) -> None:
        """A client's whole task, in place. `round_number` counts from 1."""
        record = {"client": client, "round": round_number, "time": time.time()}
        record["bytes"] = _bytes_on_interfaces()
        if client == self.clients - 1 and round_number == self.rounds:
            moved = STEP * (round_number - 1)
            pairs = zip(arrays, self.initial(), strict=True)
            record["error"] = (
                max(float(np.abs(got - start - moved).max()) for got, start in pairs) / moved
            )
        with (Path(self.folder) / f"client-{client}.jsonl").open("a") as file:
            print(json.dumps(record), file=file)
        # The steps differ and average STEP. Were they equal, a lost update would not show, and a
        # store that goes by content would take one upload for all.
        step = STEP * (0.5 + (client + 0.5) / self.clients)
        for array in arrays:
            array += step


def _bytes_on_interfaces() -> int:
    """All traffic on loopback, or this client's own if it has a link to itself."""
    rows = [
        line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines()
    ]
    counts = {row[0]: (int(row[1]), int(row[9])) for row in rows[2:]}
    return sum(counts["shaped"]) if "shaped" in counts else counts["lo"][0]

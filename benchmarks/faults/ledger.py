"""What clients were promised, and whether the run kept it.

Each update adds 1 to an element of the model that no other update touches. So the final model
shows, for every update, how often it was counted.
"""

import json
import logging
from collections import Counter
from dataclasses import dataclass

import torch

from tests.models import holding
from trisafed.cli.process import log_to
from trisafed.client import Client

ELEMENTS = 2**20
UPLOAD_BYTES = 4 * ELEMENTS  # four chunks, so that an upload can be caught halfway


def tally():
    return holding(tally=torch.zeros(ELEMENTS))


@dataclass
class Entry:
    task: int
    element: int
    receipt: bool | None = None  # None until `submit` returns, and for ever if the client is killed


class Ledger:
    """One client's own record. It outlives the client's processes."""

    def __init__(self, path):
        self._path, self._entries, self._read = path, [], 0
        path.touch()

    def write(self, **record):
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def entries(self):
        with self._path.open("rb") as file:
            file.seek(self._read)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._read += len(line)
                if "receipt" in (record := json.loads(line)):
                    self._entries[-1].receipt = record["receipt"]
                else:
                    self._entries.append(Entry(**record))
        return self._entries

    def receipts(self):
        return sum(entry.receipt is True for entry in self.entries())

    def pending(self):
        """The update that is being submitted, if any."""
        return next((entry for entry in self.entries()[-1:] if entry.receipt is None), None)


def take_part(invite, path, number, clients):
    """Client `number` of `clients`. Returns the final model."""
    log_to(logging.StreamHandler())
    model, ledger = tally(), Ledger(path)
    for task in Client(invite, model, state=path.parent / "devices"):
        serial = len(ledger.entries()) * clients + number
        element = serial * 400_009 % ELEMENTS  # an odd stride never lands twice
        with torch.no_grad():
            model.tally[element] += 1
        ledger.write(task=task.id, element=element)
        ledger.write(receipt=task.submit(examples=1))
    return model.tally.detach()


def audit(entries, rounds, weights):
    """How many updates are wrong in each way, in the history of rounds and in the weights."""
    steps = [
        (share["task"], share["weight"] * record["damping"])
        for record in rounds
        for share in record["shares"]
    ]
    in_history, step = Counter(task for task, _ in steps), dict(steps)
    times = {e.task: float(weights[e.element]) / (step.get(e.task) or 1) for e in entries}
    promised = [entry.task for entry in entries if entry.receipt]
    rest = weights.clone()
    rest[[entry.element for entry in entries if entry.task in step]] = 0
    return {
        "lost in the history": sum(not in_history[task] for task in promised),
        "lost in the weights": sum(times[task] < 0.999 for task in {*promised, *step} & {*times}),
        "twice in the history": sum(count > 1 for count in in_history.values()),
        "twice in the weights": sum(count > 1.001 for count in times.values()),
        "from nowhere": len(step.keys() - times.keys()) + int(rest.count_nonzero()),
        "task ids reused": len(entries) - len(times),
    }

"""A worker that plays any device, with the client's own code."""

import copy
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from trisafed.client.batches import Cursor
from trisafed.client.binding import Binding
from trisafed.client.encoder import Encoder
from trisafed.client.replica import Replica
from trisafed.client.statistics import Census
from trisafed.client.task import Task
from trisafed.common.data.examples import Examples, select
from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import Array, Layout
from trisafed.common.models import move_to
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.supervised import size_of
from trisafed.server.evaluator import Evaluator
from trisafed.simulator.attacks import corrupt, mislabelled
from trisafed.simulator.problem import Problem
from trisafed.simulator.repeatable import seed_all
from trisafed.simulator.scenario import Attack


@dataclass(frozen=True)
class Belongings:
    """What a device keeps from one task to the next."""

    residuals: dict[int, Array] = field(default_factory=dict)
    local_layers: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    task: bytes
    download: list[bytes]
    indices: Array
    census: Census
    belongings: Belongings
    positions: list[int]  # in each of its loaders
    seconds_per_example: float
    attack: Attack | None
    seed: int


@dataclass(frozen=True)
class Upload:
    chunks: list[bytes]  # none if the task was skipped
    belongings: Belongings
    positions: list[int]
    seconds: float  # of training


class Player:
    """Its answers depend on its arguments alone, so any worker may take any job."""

    def __init__(self, problem: Problem, layout: Layout, device: str) -> None:
        self._problem, self._layout, self._device = problem, layout, device
        self._module = move_to(_copy_of(problem.module), device)
        self._binding = Binding(self._module, layout)
        self._replica = Replica(self._binding)
        self._first_local_layers = self._binding.local_layers()

    def train(self, job: Job) -> Upload:
        if not len(job.indices):  # a private run does not know who has data
            return Upload([], job.belongings, job.positions, 0)
        seed_all(job.seed)
        self._replica.fetch(lambda _: iter(job.download), None, final=False)
        self._replica.load()
        self._binding.restore_local_layers(job.belongings.local_layers or self._first_local_layers)
        encoder = Encoder(self._binding, self._replica, job.seed)
        encoder.residuals = copy.deepcopy(job.belongings.residuals)
        message, sent = pb.Task.FromString(job.task), list[bytes]()
        cursors = [Cursor(position) for position in job.positions]

        def clock(examples: float) -> float:
            return examples * job.seconds_per_example

        def submit(examples: int, metrics: dict[str, float], work: pb.Work) -> bool:
            if job.attack:
                corrupt(self._replica, job.attack)
            header = encoder.begin(message, job.census, examples, metrics)
            header.work.CopyFrom(work)
            sent.extend(encoder.chunks(header))
            return True

        task = Task(
            message,
            self._replica,
            job.census,
            submit,
            lambda: None,
            cursors,
            self._binding.trained,
            clock,
        )
        data = self._select(self._problem.train, job.indices)
        if job.attack and job.attack.kind == "labels":
            data = mislabelled(data, self._problem.train)
        self._module.train()
        self._module.zero_grad()  # those of whichever device this worker played last
        with _as_message("the training loop"):
            metrics = self._problem.loop(self._module, data, task)
        if not task.answered:
            task.submit(size_of(data), metrics)
        kept = Belongings(encoder.residuals, self._binding.local_layers())
        seconds = clock(task.meter.examples or task.passes * len(job.indices))
        return Upload(sent, kept, [cursor.position for cursor in cursors], seconds)

    def score(self, weights: Sequence[Array], limit: int | None) -> Mapping[str, float]:
        """On `limit` of the test examples, always the same ones."""
        seed_all(0)
        indices = np.sort(np.random.default_rng(0).permutation(size_of(self._problem.test))[:limit])
        data = self._select(self._problem.test, indices)
        evaluator = Evaluator(self._module, lambda module: self._problem.evaluate(module, data))
        self._module.eval()
        with _as_message("scoring"):
            return evaluator.score(self._layout, weights, lambda *_: None)[1]

    def _select(self, dataset: Dataset[Any], indices: Array) -> Dataset[Any]:
        part = select(dataset, torch.from_numpy(indices))
        if isinstance(part, Examples):
            return Examples(part.inputs.to(self._device), part.targets.to(self._device))
        return part


def _copy_of(module: nn.Module) -> nn.Module:
    """deepcopy refuses a computed tensor, such as the one that `weight_norm` leaves in a module."""
    held = (value for part in module.modules() for value in vars(part).values())
    computed = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    return copy.deepcopy(module, computed)


@contextmanager
def _as_message(work: str) -> Iterator[None]:
    """The user's code may raise anything, and not all of that can leave a worker."""
    try:
        yield
    except TrisaFedError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = ([f for f in frames if "-packages" not in f.filename] or frames)[-1]
        raise TrisaFedError(
            f"{work} failed at {frame.filename}:{frame.lineno}: {type(error).__name__}: {error}"
        ) from error

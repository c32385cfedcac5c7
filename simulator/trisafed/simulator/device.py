"""A worker that plays any device, with the client's own code."""

import copy
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from trisafed.client.binding import Binding
from trisafed.client.encoder import Encoder
from trisafed.client.replica import Replica
from trisafed.client.statistics import Census
from trisafed.client.task import Task
from trisafed.common.data.examples import Examples, select
from trisafed.common.layout import Array, Layout
from trisafed.common.models import move_to
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.supervised import size_of
from trisafed.server.evaluator import Evaluator
from trisafed.simulator.attacks import corrupt, mislabelled
from trisafed.simulator.problem import Problem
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
    attack: Attack | None
    seed: int


@dataclass(frozen=True)
class Upload:
    chunks: list[bytes]  # none if the task was skipped
    belongings: Belongings


class Player:
    """Its answers depend on its arguments alone, so any worker may take any job."""

    def __init__(self, problem: Problem, layout: Layout, device: str) -> None:
        self._problem, self._layout, self._device = problem, layout, device
        self._module = move_to(copy.deepcopy(problem.module), device)
        self._binding = Binding(self._module, layout)
        self._replica = Replica(self._binding)
        self._first_local_layers = self._binding.local_layers()

    def train(self, job: Job) -> Upload:
        _seed(job.seed)
        self._replica.fetch(lambda _: iter(job.download), None, final=False)
        self._replica.load()
        self._binding.restore_local_layers(job.belongings.local_layers or self._first_local_layers)
        encoder = Encoder(self._binding, self._replica, job.seed)
        encoder.residuals = copy.deepcopy(job.belongings.residuals)
        message, sent = pb.Task.FromString(job.task), list[bytes]()

        def submit(examples: int, metrics: dict[str, float]) -> bool:
            if job.attack:
                corrupt(self._replica, job.attack)
            header = encoder.begin(message, job.census, examples, metrics)
            sent.extend(encoder.chunks(header))
            return True

        task = Task(message, self._replica, job.census, submit, skip=lambda: None)
        data = self._select(self._problem.train, job.indices)
        if job.attack and job.attack.kind == "labels":
            data = mislabelled(data, self._problem.train)
        self._module.train()
        metrics = self._problem.loop(self._module, data, task)
        if not task.answered:
            task.submit(size_of(data), metrics)
        return Upload(sent, Belongings(encoder.residuals, self._binding.local_layers()))

    def score(self, weights: Sequence[Array], limit: int | None) -> Mapping[str, float]:
        """On `limit` of the test examples, always the same ones."""
        _seed(0)
        indices = np.sort(np.random.default_rng(0).permutation(size_of(self._problem.test))[:limit])
        data = self._select(self._problem.test, indices)
        evaluator = Evaluator(self._module, partial(_on, self._problem, data))
        self._module.eval()
        return evaluator.score(self._layout, weights, lambda *_: None)[1]

    def _select(self, dataset: Dataset[Any], indices: Array) -> Dataset[Any]:
        part = select(dataset, torch.from_numpy(indices))
        if isinstance(part, Examples):
            return Examples(part.inputs.to(self._device), part.targets.to(self._device))
        return part


def _on(problem: Problem, data: Dataset[Any], module: Any) -> tuple[int, Mapping[str, float]]:
    return problem.evaluate(module, data)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)  # manual_seed takes a millisecond without a GPU
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)

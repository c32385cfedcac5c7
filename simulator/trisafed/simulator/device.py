"""A worker that plays any device, with the client's own code."""

import copy
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from trisafed.client.batches import Cursor, examples_in
from trisafed.client.binding import Binding
from trisafed.client.change_watch import ChangeWatch
from trisafed.client.encoder import Encoder
from trisafed.client.replica import Replica
from trisafed.client.statistics import Census
from trisafed.client.task import Task
from trisafed.common.data.examples import Examples, select
from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import Array, Layout, Role
from trisafed.common.models import move_to
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.supervised import size_of
from trisafed.server.evaluator import Evaluator
from trisafed.server.rules.weighting import mean_metrics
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
    watch: ChangeWatch
    seconds_per_example: float
    attack: Attack | None
    seed: int


@dataclass(frozen=True)
class Upload:
    chunks: list[bytes]  # none if the task was skipped
    belongings: Belongings
    positions: list[int]
    watch: ChangeWatch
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
            return Upload([], job.belongings, job.positions, job.watch, 0)
        seed_all(job.seed)
        self._replica.fetch(lambda _: iter(job.download), None, final=False)
        self._replica.load()
        kept_before = job.belongings.local_layers or self._first_local_layers
        self._binding.restore_local_layers(kept_before)
        encoder = Encoder(self._binding, self._replica, job.seed)
        encoder.residuals = copy.deepcopy(job.belongings.residuals)
        message, sent = pb.Task.FromString(job.task), list[bytes]()
        cursors = [Cursor(position) for position in job.positions]
        watch = copy.copy(job.watch)

        def clock(examples: float) -> float:
            return examples * job.seconds_per_example

        def submit(examples: int, metrics: dict[str, float], work: pb.Work, share: float) -> bool:
            if job.attack:
                corrupt(self._replica, job.attack)
            header = encoder.begin(message, job.census, examples, metrics)
            watch.note(encoder.has_trained(kept_before), share)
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
        with _as_message("the training loop"), _forward_passes(self._module) as seen:
            metrics = self._problem.loop(self._module, data, task)
        if not task.answered:
            task.submit(size_of(data), metrics)
        kept = Belongings(encoder.residuals, self._binding.local_layers())
        seconds = clock(task.meter.examples or sum(seen) or task.passes * len(job.indices))
        return Upload(sent, kept, [cursor.position for cursor in cursors], watch, seconds)

    def score(
        self, weights: Sequence[Array], limit: int | None, local_layers: list[dict[str, Tensor]]
    ) -> Mapping[str, float]:
        """On `limit` of the test examples, always the same ones.

        They are dealt among the devices whose local layers are given, which complete the model.
        """
        seed_all(0)
        indices = np.sort(np.random.default_rng(0).permutation(size_of(self._problem.test))[:limit])
        if not (owners := local_layers[: len(indices)]):
            return self._score(weights, indices)
        hands = (indices[at :: len(owners)] for at in range(len(owners)))
        return mean_metrics(
            (len(hand), self._score(self._completed(weights, own), hand))
            for own, hand in zip(owners, hands, strict=True)
        )

    def _score(self, weights: Sequence[Array], indices: Array) -> Mapping[str, float]:
        data = self._select(self._problem.test, indices)
        evaluator = Evaluator(self._module, lambda module: self._problem.evaluate(module, data))
        with _as_message("scoring"):
            return evaluator.score(self._layout, weights, lambda *_: None)[1]

    def _completed(self, weights: Sequence[Array], local_layers: dict[str, Tensor]) -> list[Array]:
        self._binding.restore_local_layers(local_layers)
        return [
            np.concatenate([values for _, values in self._binding.read(index)])
            if self._layout[index].role is Role.LOCAL
            else array
            for index, array in enumerate(weights)
        ]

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
def _forward_passes(module: nn.Module) -> Iterator[list[int]]:
    """The examples in each call of the model, which tell how much a plain loop really did."""
    seen: list[int] = []

    def count(_: nn.Module, inputs: tuple[object, ...], keywords: dict[str, object]) -> None:
        if torch.is_grad_enabled():
            seen.append(examples_in([*inputs, *keywords.values()]))

    scripted = isinstance(module, torch.jit.ScriptModule)  # these take no hooks
    with nullcontext() if scripted else module.register_forward_pre_hook(count, with_kwargs=True):
        yield seen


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

"""One turn of the training loop."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from functools import cached_property
from typing import SupportsFloat, SupportsInt, TypeVar, cast

import torch
from torch import Tensor

from trisafed.client.batches import Clock, Cursor, Meter
from trisafed.client.inertia import Inertia
from trisafed.client.replica import Replica
from trisafed.client.statistics import Census
from trisafed.common.errors import TrisaFedError
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.results import plain_count, plain_metrics

T = TypeVar("T")


class Task:
    """The model holds the global weights. Train it, then call `submit`, or else `skip`."""

    def __init__(
        self,
        message: pb.Task,
        replica: Replica,
        census: Census,
        submit: Callable[[int, dict[str, float], pb.Work, float], bool],
        skip: Callable[[], None],
        cursors: list[Cursor],
        parameters: Callable[[], list[Tensor]],
        clock: Clock = lambda _: time.monotonic(),
    ) -> None:
        self.id: int = message.id
        self.round: int = replica.version + 1
        self.batch_size: int = message.training.batch_size
        self.lr: float = message.training.lr
        self.answered = False
        self._training, self._replica, self._census = message.training, replica, census
        self._submit, self._skip = submit, skip
        self._used_proximal = False
        self._priors: dict[int, Tensor] = {}
        self._cursors, self.inertia = cursors, Inertia(parameters())
        self.meter = Meter(message.seconds, clock, parameters, self.inertia.steps)
        self._loaders: list[tuple[Iterable[object], Iterator[object]]] = []
        self.passes = 1  # of a loop that does not ask how many to make

    @property
    def epochs(self) -> int:
        self.passes = self._training.epochs
        return self.passes

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """As many batches as fit in this task's time, and at most `epochs` passes.

        It carries on where the last task stopped.
        """
        for known, rest in self._loaders:
            if known is loader:
                return self.meter.limit(rest)  # type: ignore[arg-type]
        if len(self._loaders) == len(self._cursors):
            self._cursors.append(Cursor())
        cursor = self._cursors[len(self._loaders)]
        cursor.attach(loader)
        self._loaders.append((loader, cursor.passes(self._training.epochs)))
        return self.batches(loader)

    def submit(
        self, examples: SupportsInt, metrics: Mapping[str, SupportsFloat] | None = None
    ) -> bool:
        """Send the model's change. True means that the server has stored it, and will count it."""
        count, numbers = plain_count(examples), plain_metrics(metrics)
        if not count:
            self.skip()
            return False
        if self._training.proximal and not self._used_proximal:
            raise TrisaFedError("this run uses FedProx: add task.proximal() to the loss")
        self._answer()
        work = self.meter.work(self._passes_made(count))
        work.inertia, work.adaptive = self.inertia.share, self.inertia.is_adaptive
        return self._submit(count, numbers, work, 1 if self.inertia.steps() else work.passes)

    def skip(self) -> None:
        """Decline. The server asks again later."""
        self._answer()
        self._skip()

    def proximal(self) -> Tensor:
        """FedProx's term μ/2·‖w − global w‖², to add to the loss. It is 0 if the run has none."""
        self._used_proximal = True
        if not self._training.proximal:
            return torch.zeros(())
        distances = [(own - pulled).abs().square().sum() for own, pulled in self._pulled]
        return self._training.proximal / 2 * sum(distances[1:], distances[0])

    def with_prior(self, logits: Tensor) -> Tensor:
        """The logits for the loss, with those of the classes that this device lacks lowered.

        The model then need not unlearn those classes. The others keep their logits, so that it
        still learns how common each is. Classes lie along dimension 1. Nothing changes without
        `labels`, on a device with one class, or if the run has no label prior.
        """
        if not (self._training.label_prior and self._census.counts):
            return logits
        classes = logits.shape[1] if logits.dim() > 1 else 1
        if classes not in self._priors:
            self._priors[classes] = _log_prior(self._census.counts, classes).to(logits)
        return logits + self._priors[classes].view(-1, *[1] * (logits.dim() - 2))

    @cached_property
    def _pulled(self) -> list[tuple[Tensor, Tensor]]:
        return self._replica.pulled()

    def _passes_made(self, examples: int) -> float:
        if not self.meter.steps:
            return self.passes
        loaders = [loader for loader, _ in self._loaders]
        with suppress(TypeError):  # a DataLoader over a stream has no length
            if batches := sum(len(cast(Sized, loader)) for loader in loaders):
                return self.meter.batches / batches
        return self.meter.examples / examples

    def _answer(self) -> None:
        if self.answered:
            raise TrisaFedError("this task has already been submitted or skipped")
        self.answered = True
        self.inertia.stop_counting_gradients()


def _log_prior(counts: Mapping[str, int], outputs: int) -> Tensor:
    numbers = [str(number) for number in range(max(outputs, 2))]
    for label in counts.keys() - numbers:
        raise TrisaFedError(
            f"the label prior needs labels that number the model's {outputs} outputs, not {label!r}"
        )
    if len(counts) < 2:
        return torch.zeros(outputs)  # with all others lowered there would be nothing to learn
    # The log of every class's share would teach the model that all are equally common. A missing
    # class goes most of the way down to a count of one: any lower, and classes that no site holds
    # together are slow to be told apart.
    lowered = -0.75 * math.log(sum(counts.values()) / len(counts))
    return torch.tensor([0.0 if number in counts else lowered for number in numbers[:outputs]])

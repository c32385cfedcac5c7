"""Going through a loader task by task, and stopping in time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler

from trisafed.common.errors import TrisaFedError
from trisafed.common.proto import federation_pb2 as pb

T = TypeVar("T")
# The time in seconds. It is told the examples trained on so far, which drive a virtual clock.
Clock: TypeAlias = Callable[[int], float]

_SAMPLED_VALUES = 2**16  # enough for a ratio of distances
_MOST_GATHERED = 1024  # a loop may step only after its batches, and those may have no end
_END: Any = object()


@dataclass
class Cursor:
    """A place in a loader, which outlives the task."""

    position: int = 0  # batches into the pass
    loader: Iterable[Any] = ()
    rest: Iterator[Any] | None = None

    def attach(self, loader: Iterable[Any]) -> None:
        """A script may make its loader anew for each task, and must still get to its end."""
        if isinstance(loader, Iterator):
            raise TrisaFedError(
                "task.batches needs something that it can go through again, such as a DataLoader"
                f" or a list, and a {type(loader).__name__} is used up after one pass"
            )
        if loader is self.loader:
            return
        self.loader, self.rest = loader, None
        if _shuffles(loader):
            self.position = 0
        elif self.position:
            self.rest = iter(loader)
            self.position = sum(1 for _ in islice(self.rest, self.position))

    def passes(self, count: int) -> Iterator[Any]:
        """Batches from here until it has come round to here `count` times."""
        end, laps = (count, self.position), 0
        while (laps, self.position) < end:
            if self.rest is None:
                self.rest = iter(self.loader)
            if (batch := next(self.rest, _END)) is _END:
                self.rest, self.position, laps = None, 0, laps + 1
            else:
                self.position += 1
                yield batch


def _shuffles(loader: object) -> bool:
    return isinstance(loader, DataLoader) and isinstance(
        loader.sampler, RandomSampler | WeightedRandomSampler
    )


class Meter:
    """Measures one task's steps, and ends them at the deadline.

    A step that gathers the gradients of several batches is never cut in two, or most of a slow
    client's updates would be empty.
    """

    def __init__(
        self,
        seconds: float,
        clock: Clock,
        parameters: Callable[[], Sequence[Tensor]],
        optimizer_steps: Callable[[], int],
    ) -> None:
        self._allowed, self._clock, self._parameters = seconds or math.inf, clock, parameters
        self._optimizer_steps = optimizer_steps
        self.steps = self.batches = self.examples = 0
        self._gathered = 0  # batches of the step that is under way
        self._began = self._seconds = 0.0
        self._origin = torch.zeros(0)  # only a task with a deadline measures distances
        self._distances: list[float] = []

    def limit(self, batches: Iterable[T]) -> Iterator[T]:
        if not self.steps:
            if self._allowed < math.inf:
                self._origin = self._sample()
            self._began = self._clock(0)
        remaining = iter(batches)
        while self._has_time() and (batch := next(remaining, _END)) is not _END:
            if not self._gathered:
                if len(self._origin) and self.steps == 2 ** len(self._distances):
                    self._distances.append(self._distance())
                self.steps += 1
            self.batches, self.examples = self.batches + 1, self.examples + examples_in(batch)
            before = self._optimizer_steps()
            try:
                yield batch
            finally:  # the loop may break off
                self._seconds = self._clock(self.examples) - self._began
            is_mid_step = self._optimizer_steps() == before and self._awaits_a_step()
            self._gathered = (self._gathered + 1) % _MOST_GATHERED if is_mid_step else 0

    def work(self, passes: float) -> pb.Work:
        distances = [*self._distances, self._distance()] if len(self._origin) else []
        return pb.Work(passes=passes, steps=self.steps, seconds=self._seconds, distances=distances)

    def _has_time(self) -> bool:
        """For one more step of the usual length. There is always time for the first."""
        if not self.steps or self._gathered:
            return True
        return self._seconds * (1 + 1 / self.steps) <= self._allowed

    def _awaits_a_step(self) -> bool:
        """Until an optimizer has stepped, the loop may be one that steps by hand."""
        if self._optimizer_steps():
            return True
        if self.steps > 1 or not len(self._origin):
            return False
        return any(own.grad is not None for own in self._parameters()) and not self._distance()

    @torch.no_grad()
    def _sample(self) -> Tensor:
        parameters = self._parameters()
        stride = sum(own.numel() for own in parameters) // _SAMPLED_VALUES | 1
        return torch.cat([own.flatten()[::stride].cpu() for own in parameters])

    def _distance(self) -> float:
        return float((self._sample() - self._origin).abs().double().norm())


def examples_in(batch: object) -> int:
    if (array := next(_arrays_in(batch), None)) is not None:
        return len(array)
    return len(batch) if isinstance(batch, Sized) else 1


def _arrays_in(batch: Any) -> Iterator[Sized]:
    if getattr(batch, "ndim", 0):
        yield batch
    elif hasattr(batch, "keys") or isinstance(batch, list | tuple):
        for part in dict(batch).values() if hasattr(batch, "keys") else batch:
            yield from _arrays_in(part)

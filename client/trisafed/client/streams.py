"""An `IterableDataset` as the built-in trainer needs it: counted, and in batches."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

from torch.utils.data import Dataset, IterableDataset, default_collate

from trisafed.common.data.examples import targets_of
from trisafed.common.errors import TrisaFedError

log = logging.getLogger("trisafed")

_SUSPICIOUSLY_LONG = 10**6


def counting_streams(
    current: Callable[[], Dataset[Any]], examples: Callable[[], int] | None
) -> Callable[[], Dataset[Any]]:
    """Like `current`, but whatever `IterableDataset` it gives is one and the same `Stream`."""
    stream = Stream(current, examples)

    def data() -> Dataset[Any]:
        if isinstance(found := current(), IterableDataset):
            return stream
        if isinstance(found, Iterator):
            raise TrisaFedError(
                f"fit needs a dataset, and a {type(found).__name__} is soon used up"
            )
        return found

    return data


class Stream(IterableDataset[Any]):
    """Unless it is told its length, that is the length of its last whole pass."""

    def __init__(
        self, current: Callable[[], Dataset[Any]], examples: Callable[[], int] | None
    ) -> None:
        self._current, self._examples = current, examples
        self._counted = 0
        self._loaders: dict[int, _Batches] = {}

    @property
    def targets(self) -> object:
        return targets_of(self._current())

    def __iter__(self) -> Iterator[Any]:
        count = 0
        for example in cast(Iterable[Any], self._current()):
            count += 1
            yield example
        if self._counted and not count:
            raise TrisaFedError(
                "the stream was empty when it was read a second time; its __iter__ has to start"
                " again from the first example"
            )
        self._counted = count

    def __len__(self) -> int:
        if self._examples:
            return self._examples()
        with suppress(TypeError):
            return len(cast(Sized, self._current()))
        if not self._counted:
            for number, _ in enumerate(self):
                if number == _SUSPICIOUSLY_LONG:
                    log.warning("still counting the stream; Client(examples=...) spares that")
        return self._counted

    def loader(self, batch_size: int) -> Iterable[Any]:
        """The same object each time, so that a task carries on where the last one stopped."""
        return self._loaders.setdefault(batch_size, _Batches(self, batch_size))


@dataclass(frozen=True)
class _Batches:
    stream: Stream
    size: int

    def __iter__(self) -> Iterator[Any]:
        rest = iter(self.stream)
        batch = list(islice(rest, self.size))
        while batch:
            following = list(islice(rest, self.size))
            if self.size > 1 and len(following) == 1:  # BatchNorm cannot train on one example
                batch, following = batch + following, []
            yield default_collate(batch)
            batch = following

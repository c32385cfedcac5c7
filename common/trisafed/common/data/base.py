"""What every source of data has in common."""

import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError
from torch.utils.data import Dataset

from trisafed.common.data.examples import no_examples
from trisafed.common.data.schema import Schema, SiteSummary, agree, value_key
from trisafed.common.errors import TrisaFedError

MAX_GIB = 4

Split = Literal["train", "test"]


class Source(ABC):
    """Data that may grow. Both methods are cheap as long as it does not change."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._summary: SiteSummary | None = None
        self._own_schema: Schema | None = None
        self._loaded: tuple[Schema | None, Dataset[Any]] | None = None

    def summary(self) -> SiteSummary | None:
        """What this site tells the server, or None if there is nothing to agree on."""
        self._poll()
        try:
            self._summary = self._summary or self._describe()
        except ValidationError as error:
            problem = error.errors()[0]
            raise TrisaFedError(f"{self.name}: {problem['loc'][0]}: {problem['msg']}") from error
        return self._summary

    def load(self, schema: Schema | None) -> Dataset[Any]:
        """The examples as they are now: the same object, if nothing has changed."""
        self._poll()
        schema = schema or self._own_schema
        if self._loaded is None or self._loaded[0] != schema:
            if schema is None and (summary := self._summary_to_agree_alone()):
                if summary.is_empty:
                    self._loaded = None, no_examples()
                    return self._loaded[1]
                schema = self._own_schema = agree({self.name: summary})
            self._loaded = schema, self._build(schema)
        return self._loaded[1]

    def _poll(self) -> None:
        if self._refresh():
            self._summary = self._loaded = None

    def _summary_to_agree_alone(self) -> SiteSummary | None:
        return self.summary()

    def _require(self, schema: Schema | None, kind: str) -> Schema:
        if schema is None or schema.kind != kind:
            agreed = schema.kind if schema else "nothing"
            raise TrisaFedError(f"{self.name}: this data is {kind}, but the run's is {agreed}")
        return schema

    @abstractmethod
    def _refresh(self) -> bool:
        """Look for changes, and say whether there were any."""

    @abstractmethod
    def _describe(self) -> SiteSummary | None: ...

    @abstractmethod
    def _build(self, schema: Schema | None) -> Dataset[Any]: ...


def check_size(name: str, examples: int, bytes_each: int) -> None:
    if examples * bytes_each > MAX_GIB << 30:
        raise TrisaFedError(f"{name}: {examples} examples would take over {MAX_GIB} GiB")


def class_indices(
    names: Sequence[str], codes: NDArray[Any], schema: Schema, place: Callable[[int], str]
) -> NDArray[np.int64]:
    """The output of each example, whose class is `names[code]`. `place` locates an example."""
    outputs = {value_key(name): index for index, name in enumerate(schema.classes)}
    found = np.array([outputs.get(value_key(name), -1) for name in names], np.int64).take(codes)
    if (found < 0).any():
        first = int(found.argmin())
        raise TrisaFedError(
            f"{place(first)}: the class '{names[codes[first]]}' is not one of this run's "
            f"({', '.join(schema.classes[:20])}); correct it, or declare it when a run starts"
        )
    return found


@functools.lru_cache(maxsize=4096)
def warn_once(message: str) -> None:
    """A growing file is read many times, and its flaws need saying only once."""
    logging.getLogger("trisafed.data").warning(message)

"""The entry point for a training script."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset

from trisafed.client.connection import Connection
from trisafed.client.memory import default_folder
from trisafed.client.statistics import Census
from trisafed.client.streams import counting_streams
from trisafed.client.task import Task
from trisafed.client.trainer import train
from trisafed.client.visit import Visit
from trisafed.common.constants import GIVE_UP_SECONDS
from trisafed.common.data.examples import targets_of
from trisafed.common.errors import TrisaFedError
from trisafed.common.supervised import Evaluate, Loss, size_of, standard_loss


class Client:
    """Iterate over it for training tasks. When the loop ends, `model` is the final model.

    Args:
        server: An invite file, or "HOST:PORT" together with `insecure` and `name`.
        model: It is loaded in place before each task.
        labels: Gives a label for each local example. It is called anew for each report, so the
            data may grow. Only a count, an entropy and a divergence leave the device.
        examples: For data without labels: gives the number of local examples.
        evaluate: Scores the model on held-out data, giving an example count and metrics.
        state: The folder where this device remembers things between restarts.
        give_up_after: How many seconds the server may be out of reach.
    """

    def __init__(
        self,
        server: str | Path,
        model: nn.Module,
        *,
        labels: Callable[[], Iterable[Any]] | None = None,
        examples: Callable[[], int] | None = None,
        evaluate: Evaluate | None = None,
        insecure: bool = False,
        name: str | None = None,
        state: str | Path | None = None,
        give_up_after: float = GIVE_UP_SECONDS,
    ) -> None:
        _require_whole(model)
        for keyword, value in {
            "labels": labels,
            "examples": examples,
            "evaluate": evaluate,
        }.items():
            if value is not None and not callable(value):
                raise TrisaFedError(f"{keyword} must be a function, as in {keyword}=lambda: ...")
        self.model, self.name = model, name
        self._labels, self._examples, self._evaluate = labels, examples, evaluate
        self._state = Path(state) if state else default_folder()
        self._connection = Connection(server, insecure, name, self._state, give_up_after)
        self._visit: Visit | None = None

    @property
    def finished(self) -> bool:
        """Whether the run is over. A long task can check this, and stop early."""
        return self._visit is not None and self._visit.link.finished.is_set()

    def __iter__(self) -> Iterator[Task]:
        return self._tasks(self._take_census)

    def fit(
        self, dataset: Dataset[Any] | Callable[[], Dataset[Any]], loss: Loss = standard_loss
    ) -> None:
        """Train on (input, target) pairs with the built-in trainer until the run is over.

        `dataset` may grow, or be a function that gives the data as it now is.
        """
        current = counting_streams(
            dataset if callable(dataset) else lambda: dataset, self._examples
        )

        def take_census() -> Census:
            if self._labels:
                return self._take_census()
            data = current()
            targets = targets_of(data)
            return Census(size_of(data)) if targets is None else Census.of(targets)

        for task in self._tasks(take_census):
            data = current()
            examples = size_of(data)
            metrics = train(self.model, data, task, loss, cancelled=lambda: self.finished)
            task.submit(examples if metrics else 0, metrics)

    def _take_census(self) -> Census:
        if self._labels:
            return Census.of(self._labels())
        return Census(self._examples() if self._examples else None)

    def _tasks(self, take_census: Callable[[], Census]) -> Iterator[Task]:
        self._connection.open()
        self._visit = None
        try:
            self._visit = Visit(
                self._connection, self.model, take_census, self._evaluate, self._state
            )
            self.name = self._visit.join()
            yield from self._visit.tasks()
        finally:
            if self._visit:
                self._visit.link.leave(wait=True)
            self._connection.close()


def _require_whole(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TrisaFedError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        if (
            isinstance(module, DistributedDataParallel)
            and (ranks := module.process_group.size()) > 1
        ):
            raise TrisaFedError(
                f"DistributedDataParallel would have the global weights in only this one of its"
                f" {ranks} ranks. Give Client the model.module of one rank, and broadcast its"
                " state_dict to the others at the start of each task"
            )

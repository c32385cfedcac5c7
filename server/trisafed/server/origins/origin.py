"""What a server asks of the place that its model comes from."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

from trisafed.common.data.schema import Schema, SiteSummary
from trisafed.common.errors import Refused
from trisafed.common.layout import Array, Layout, TensorSpec, first_difference

if TYPE_CHECKING:
    from trisafed.server.evaluator import Evaluator


class Origin(Protocol):
    schema: Schema | None

    @property
    def awaits_schema(self) -> bool:
        """Whether the model takes its size from data that the sites have yet to describe."""

    @property
    def has_weights_only(self) -> bool:
        """Whether it takes a client to say which tensors are parameters."""

    def summary(self) -> SiteSummary | None:
        """Of the server's own evaluation data."""

    def specs(self, known: Sequence[TensorSpec]) -> list[TensorSpec]:
        """The model's tensors, if it has any yet. `known` are a stored run's, or a client's."""

    def lay_out(self, specs: Sequence[TensorSpec]) -> tuple[Layout, list[Array]]:
        """The layout and the first weights of a new run."""

    def into_evaluator(self) -> "Evaluator | None":
        """Lets go of the initial weights, which the run has by now."""


def require_same_model(ours: Iterable[TensorSpec], clients: Sequence[TensorSpec]) -> None:
    if difference := first_difference(ours, clients, "the server's", "this client's"):
        raise Refused(f"the models differ: {difference}; give both the same model")

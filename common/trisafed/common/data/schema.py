"""What sites tell each other about their data, and the meaning that they agree on.

Everything here crosses the network, so every size is bounded and every number finite.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import median, median_low, pstdev
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from trisafed.common.errors import TrisaFedError

MAX_COLUMNS = 4096
MAX_CLASSES = 1000
MAX_CATEGORIES = 50
MAX_NAME = 200
MAX_SIDE = 64
MAX_NUMBER = 1e30
MAX_WHOLE_CLASS = 99

Name = Annotated[str, Field(max_length=MAX_NAME, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]
Task = Literal["auto", "classification", "regression"]


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Column(_Message):
    """A column of a table. Its kind is "unknown" until some site has a value in it."""

    name: Name = ""
    kind: Literal["unknown", "number", "date", "category"] = "unknown"
    centre: float = Field(0.0, ge=-MAX_NUMBER, le=MAX_NUMBER)
    scale: float = Field(0.0, ge=0, le=MAX_NUMBER)  # 0: too few rows to tell
    categories: list[Name] = Field([], max_length=MAX_CATEGORIES)

    @property
    def width(self) -> int:
        """How many of the model's inputs the column fills."""
        return len(self.categories) if self.kind == "category" else 1


class _Description(_Message):
    kind: Literal["table", "images", "arrays"]
    classes: list[Name] = Field([], max_length=MAX_CLASSES)
    columns: list[Column] = Field([], max_length=MAX_COLUMNS)
    target: Column = Column()
    channels: int = Field(0, ge=0, le=4)
    height: int = Field(0, ge=0, le=MAX_SIDE)
    width: int = Field(0, ge=0, le=MAX_SIDE)


class SiteSummary(_Description):
    """What one site shares. It holds no count, and no value from a single row."""

    @property
    def is_empty(self) -> bool:
        return not self.classes and self.target.kind == "unknown"


class Schema(_Description):
    """What every input and output of the model means, at every site."""

    task: Literal["classification", "regression"] = "classification"

    @property
    def inputs(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.task == "classification" else 1

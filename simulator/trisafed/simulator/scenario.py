"""A fleet and its data, as a TOML file describes them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from trisafed.common.configuration import flatten, load_settings, require_preset
from trisafed.common.settings import Section, Settings, Share
from trisafed.simulator.mistakes import checked

_MOST_EXAMPLES = 200_000_000

T = TypeVar("T")


def _ordered(ends: tuple[Any, Any]) -> tuple[Any, Any]:
    if ends[0] > ends[1]:
        raise ValueError("a range is [lowest, highest]")
    return ends


# [lowest, highest], or one number for both.
Range = Annotated[
    tuple[T, T],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else (value, value)),
    AfterValidator(_ordered),
]
Fraction = Annotated[float, Field(ge=0, le=1)]
Factor = Annotated[float, Field(ge=1)]
Seconds = Annotated[float, Field(ge=0.01)]
_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Partition(Section):
    kind: Annotated[Literal["iid", "dirichlet", "classes"], _ANY_CASE] = "iid"
    examples: Range[Annotated[int, Field(gt=0, le=10**8)]] | None = None
    classes: Range[PositiveInt] = (2, 6)
    alpha: PositiveFloat = 0.3
    slow_classes: tuple[NonNegativeInt, ...] = ()
    slow_share: Share = 0.2


class Growth(Section):
    start: Range[Fraction] = (1, 1)
    gains: Annotated[tuple[Range[Fraction], ...], Field(min_length=1)] = ((0.02, 0.02),)
    every: Seconds | Literal["round"] = 5.0


class Drift(Section):
    classes: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
    at: NonNegativeFloat
    share: Share = 0.05
    examples: Annotated[int, Field(gt=0, le=10**8)] = 300
    seconds: NonNegativeFloat = 0


class Speed(Section):
    examples_per_second: PositiveFloat = 1000
    spread: Factor = 1
    jitter: Factor = 1


class Links(Section):
    up_mbit: Range[PositiveFloat] = (10, 10)
    down_mbit: Range[PositiveFloat] = (40, 40)
    latency: NonNegativeFloat = 0.02


class Dropouts(Section):
    online: Seconds
    offline: Seconds


class Attack(Section):
    kind: Annotated[Literal["sign", "scale", "labels"], _ANY_CASE]
    share: Share = 0.2
    factor: PositiveFloat = 10


class Scenario(Section):
    data: str = "sample"
    label: str | None = None
    model: str | None = None
    loop: str | None = None
    evaluate: str | None = None
    devices: Annotated[int, Field(gt=0, le=10**6)] = 60
    seconds: PositiveFloat | None = None
    rounds: PositiveInt | None = None
    target: float | None = None
    target_metric: str | None = None
    score_every: Seconds = 5
    score_examples: PositiveInt = 2000
    score_on: Annotated[Literal["test", "validation"], _ANY_CASE] = "test"
    partition: Partition = Partition()
    growth: Growth = Growth()
    drift: Drift | None = None
    speed: Speed = Speed()
    links: Links = Links()
    dropouts: Dropouts | None = None
    attack: Attack | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    contenders: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _fits_in_memory(self) -> Self:
        own = self.partition.examples[1] if self.partition.examples else 0
        new = self.drift.examples * self.drift.share if self.drift else 0
        if self.devices * (own + new) > _MOST_EXAMPLES:
            raise ValueError(f"its devices would hold over {_MOST_EXAMPLES:,} examples in all")
        return self

    def changed(self, **values: object) -> "Scenario":
        """A checked copy. Values of None are left out."""
        return self.overlaid({key: value for key, value in values.items() if value is not None})

    def overlaid(self, values: Mapping[str, object]) -> "Scenario":
        """A new target is not bound to the old one's metric."""
        kept = self.model_dump(exclude={"target_metric"} if "target" in values else None)
        return checked(Scenario, {**kept, **values})

    def target_for(self, metric: str) -> float | None:
        """An accuracy says nothing of a run on other data, which is judged by its loss."""
        return self.target if self.target_metric in (None, metric) else None

    def settings_for(
        self,
        name: str | None = None,
        config: Path | None = None,
        overrides: Mapping[str, object] | None = None,
    ) -> Settings:
        """Of a preset or a contender. The scenario's own settings rank just above the preset's."""
        name = name if name in self.contenders else name and name.lower()
        if name:
            require_preset(name, self.contenders)
        shared, own = flatten(self.settings), flatten(self.contenders.get(name or "", {}))
        preset = own.pop("preset", "trisafed") if name in self.contenders else name
        if self.seconds or self.rounds:  # a preset's own end would make a comparison unfair
            shared = {"stop.rounds": None} | shared
        return load_settings(preset, config, overrides, scenario=shared | own)

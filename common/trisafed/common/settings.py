"""Every setting of a run, with its default. The defaults are the `trisafed` preset."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from trisafed.common.addresses import check_address
from trisafed.common.plugins import suggestion


def _split_commas(value: object) -> object:
    if isinstance(value, str | int | float):
        return [part.strip() for part in str(value).split(",") if part.strip()]
    return value


def _known_codec(name: str) -> str:
    from trisafed.common.codecs import CODECS  # numpy, which most commands do without

    if name.lower() not in CODECS:
        raise ValueError(suggestion(name, CODECS))
    return name.lower()


def _is_sparse(codec: str) -> bool:
    from trisafed.common.codecs import CODECS

    return CODECS[codec].is_sparse


def _whole_codec(name: str) -> str:
    if _is_sparse(name := _known_codec(name)):
        raise ValueError("it leaves values out, so it is for uploads only")
    return name


_MOMENTUM = 0.75

Address = Annotated[str, AfterValidator(check_address)]
Words = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]
Share = Annotated[float, Field(gt=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(gt=0, lt=2**31)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Server(Section):
    model: str | None = None
    listen: Address = "127.0.0.1:50051"
    advertise: Address | None = None
    state: Path = Path("trisafed-state")
    insecure: bool = False
    certificate: Path | None = None
    key: Path | None = None
    authority: Path | None = None
    keep_serving: bool = False
    keep_versions: NonNegativeInt = 6

    @model_validator(mode="after")
    def _certificate_has_key(self) -> Self:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("set server.certificate and server.key together")
        return self


class Stop(Section):
    rounds: PositiveInt | None = None
    seconds: PositiveFloat | None = None
    epochs: PositiveFloat | None = None
    target: float | None = None
    plateau: PositiveInt | None = None


class Schedule(Section):
    synchronous: bool = False
    equal_time: bool = True
    concurrency: PositiveInt | None = 20
    buffer: PositiveInt | None = None
    round_seconds: PositiveFloat | None = None
    slot_seconds: PositiveFloat = 600
    min_clients: PositiveInt = 1
    quorum: PositiveInt = 1

    @model_validator(mode="after")
    def _quorum_is_reachable(self) -> Self:
        if self.synchronous and self.quorum > (self.concurrency or self.quorum):
            raise ValueError("schedule.quorum is more than schedule.concurrency")
        return self


class Selection(Section):
    name: str = "novelty"
    sre: Literal["symmetric", "paper"] = "symmetric"
    share: Share = 0.5
    seed: NonNegativeInt = 0


class Layers(Section):
    phase: PositiveInt = 2
    full: PositiveInt = 1
    choose: Literal["change", "rounds"] = "change"
    warmup: NonNegativeInt = 20
    min_deep: NonNegativeInt = 2**16
    shallow_share: Share = 0.25
    shallow_head: bool = True
    shallow: Words = ()
    deep: Words = ()
    local: Words = ()

    @model_validator(mode="after")
    def _full_fits_phase(self) -> Self:
        if self.full > self.phase:
            raise ValueError("layers.full is more than layers.phase")
        return self


class Weighting(Section):
    name: str = "product"
    examples: bool = True
    freshness: Literal["exponential", "polynomial", "none"] = "polynomial"
    alpha: Share = 0.7357588823428847  # 2/e
    information: Literal["entropy", "labels", "none"] = "none"
    entropy_floor: PositiveFloat = 0.5
    steps: bool = True
    average: Literal["changes", "parameters"] = "changes"
    damping: Literal["always", "none"] = "always"
    guard: bool = True

    @property
    def sends_values(self) -> bool:
        """Whether updates hold parameters, in place of their changes."""
        return self.average == "parameters"


class Aggregation(Section):
    name: Literal["mean", "median", "trimmed_mean", "multi_krum"] = "mean"
    hostile: Annotated[float, Field(gt=0, lt=0.5)] = 0.3


class Privacy(Section):
    epsilon: Annotated[float, Field(ge=0.001, le=1000)] | None = None
    delta: Annotated[float, Field(gt=0, le=0.1)] = 1e-5
    clients: Count | None = None
    clip: PositiveFloat = 1
    rounds: Count = 50
    noise: Annotated[float, Field(ge=0.01)] | None = None


class Optimizer(Section):
    name: str = "whitened"
    lr: PositiveFloat | None = None
    momentum: Decay | None = None
    max_gain: Annotated[float, Field(ge=1, le=100)] = 32
    beta1: Decay = 0.9
    beta2: Decay | None = None
    tau: PositiveFloat = 1e-3
    form: Literal["corrected", "reddi"] = "corrected"
    options: dict[str, Any] = {}


class Averaging(Section):
    decay: Decay = 0.95


class Wire(Section):
    upload: Annotated[str, AfterValidator(_known_codec)] = "float"
    download: Annotated[str, AfterValidator(_whole_codec)] = "float"


class Train(Section):
    epochs: Count = 1
    batch_size: Count = 32
    lr: PositiveFloat = 0.05
    proximal: NonNegativeFloat = 0
    label_prior: bool = False


class Evaluation(Section):
    data: str | None = None
    label: str | None = None
    every: PositiveInt | None = None
    wait_seconds: PositiveFloat = 600
    metric: str | None = None
    goal: Literal["max", "min"] | None = None
    deliver: Literal["best", "last"] = "best"


class Data(Section):
    task: Literal["auto", "classification", "regression"] = "auto"
    classes: Words = ()


class Limits(Section):
    connections: Count = 5000
    requests_per_second: PositiveFloat = 1000
    silence_seconds: Annotated[float, Field(ge=3, le=86400)] = 30
    stall_seconds: PositiveFloat = 120
    transfer_seconds: PositiveFloat = 86400


class Observe(Section):
    dashboard: Address | None = "127.0.0.1:0"
    tensorboard: Path | None = None
    log: Literal["text", "json"] = "text"


# With any other value, one client's data would reach the model by a way that has no noise on it.
_PRIVATE: dict[str, dict[str, object]] = {
    "stop": {"epochs": None},
    "schedule": {
        "synchronous": False,
        "equal_time": False,
        "concurrency": None,
        "buffer": None,
        "quorum": 1,
    },
    "selection": {"name": "random"},
    "layers": {"phase": 1},
    "weighting": {
        "name": "product",
        "examples": False,
        "freshness": "none",
        "information": "none",
        "average": "changes",
        "damping": "none",
        "guard": False,
    },
    "aggregation": {"name": "mean"},
}


class Settings(Section):
    server: Server = Server()
    stop: Stop = Stop()
    schedule: Schedule = Schedule()
    selection: Selection = Selection()
    layers: Layers = Layers()
    weighting: Weighting = Weighting()
    aggregation: Aggregation = Aggregation()
    privacy: Privacy = Privacy()
    optimizer: Optimizer = Optimizer()
    averaging: Averaging = Averaging()
    wire: Wire = Wire()
    train: Train = Train()
    evaluation: Evaluation = Evaluation()
    data: Data = Data()
    limits: Limits = Limits()
    observe: Observe = Observe()

    @property
    def rounds_have_deadlines(self) -> bool:
        """In place of a barrier, or of a buffer to fill."""
        schedule = self.schedule
        return not (schedule.synchronous or schedule.buffer) and self.aggregation.name == "mean"

    @property
    def server_optimizer(self) -> Optimizer:
        """With its momentum settled.

        Unasked, momentum would multiply a chosen learning rate or privacy's noise, and make a
        buffer of late updates overshoot.
        """
        optimizer = self.optimizer
        is_fresh = self.rounds_have_deadlines or self.schedule.synchronous
        is_safe = is_fresh and not (optimizer.lr or self.privacy.epsilon)
        if optimizer.name == "whitened" and optimizer.momentum is None and is_safe:
            return optimizer.model_copy(update={"momentum": _MOMENTUM})
        return optimizer

    @model_validator(mode="after")
    def _sparse_uploads_carry_changes(self) -> Self:
        if self.weighting.sends_values and _is_sparse(self.wire.upload):
            raise ValueError(f"wire.upload={self.wire.upload} needs weighting.average=changes")
        return self

    @model_validator(mode="before")
    @classmethod
    def _private_defaults(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and _set_in(given.get("privacy")).get("epsilon")):
            return given
        return given | {name: _PRIVATE[name] | _set_in(given.get(name)) for name in _PRIVATE}

    @model_validator(mode="after")
    def _guarantee_holds(self) -> Self:
        if not self.privacy.epsilon:
            if self.privacy != Privacy():
                raise ValueError("the privacy settings do nothing without privacy.epsilon")
            return self
        conflicts = [
            f"{name}.{key}={str(found).lower()} (needs {str(needed).lower()})"
            for name, values in _PRIVATE.items()
            for key, needed in values.items()
            if (found := getattr(getattr(self, name), key)) != needed
        ]
        if conflicts:
            raise ValueError(
                f"these settings would void the privacy guarantee: {', '.join(conflicts)}."
                " Leave them out or give those values, and use the default preset"
            )
        if not (self.privacy.clients and self.schedule.round_seconds):
            raise ValueError(
                "a private run needs privacy.clients, about how many clients answer in a round,"
                " and schedule.round_seconds, about how long they take"
            )
        return self


def _set_in(section: Any) -> dict[str, Any]:
    return section.model_dump(exclude_unset=True) if isinstance(section, Section) else section or {}

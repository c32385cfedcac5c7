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


def _split_commas(value: object) -> object:
    if isinstance(value, str | int | float):
        return [part.strip() for part in str(value).split(",") if part.strip()]
    return value


def check_address(address: str) -> str:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"'{address}' is not an address of the form HOST:PORT")
    return address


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

    @model_validator(mode="after")
    def _certificate_has_key(self) -> Self:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("set server.certificate and server.key together")
        return self


class Stop(Section):
    rounds: PositiveInt | None = None
    seconds: PositiveFloat | None = None
    target: float | None = None
    plateau: PositiveInt | None = None


class Schedule(Section):
    synchronous: bool = False
    concurrency: PositiveInt | None = 12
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
    name: str = "sre_waiting"
    sre: Literal["symmetric", "paper"] = "symmetric"
    share: Share = 0.5
    seed: NonNegativeInt = 0


class Layers(Section):
    phase: PositiveInt = 3
    full: PositiveInt = 1
    warmup: NonNegativeInt = 100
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
    information: Literal["entropy", "labels", "none"] = "entropy"
    entropy_floor: PositiveFloat = 0.5
    average: Literal["changes", "parameters"] = "changes"
    damping: Literal["unusual", "always", "none"] = "unusual"
    guard: bool = True


class Optimizer(Section):
    name: str = "fedavg"
    lr: PositiveFloat | None = None
    momentum: Decay = 0
    beta1: Decay = 0.9
    beta2: Decay | None = None
    tau: PositiveFloat = 1e-3
    form: Literal["corrected", "reddi"] = "corrected"
    options: dict[str, Any] = {}
    pace_stale: bool = True


class Averaging(Section):
    decay: Decay = 0.8
    catch_up: bool = True


class Wire(Section):
    upload: Literal["lossless", "int8", "int4", "topk"] = "int4"
    download: Literal["lossless", "int8", "int4"] = "int8"


class Train(Section):
    epochs: Count = 1
    batch_size: Count = 32
    lr: PositiveFloat = 0.05
    proximal: NonNegativeFloat = 0
    label_prior: bool = True


class Evaluation(Section):
    data: str | None = None
    label: str | None = None
    every: PositiveInt | None = None
    wait_seconds: PositiveFloat = 600
    metric: str | None = None
    goal: Literal["max", "min"] | None = None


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


class Settings(Section):
    server: Server = Server()
    stop: Stop = Stop()
    schedule: Schedule = Schedule()
    selection: Selection = Selection()
    layers: Layers = Layers()
    weighting: Weighting = Weighting()
    optimizer: Optimizer = Optimizer()
    averaging: Averaging = Averaging()
    wire: Wire = Wire()
    train: Train = Train()
    evaluation: Evaluation = Evaluation()
    data: Data = Data()
    limits: Limits = Limits()
    observe: Observe = Observe()

    @model_validator(mode="after")
    def _topk_carries_changes(self) -> Self:
        if self.wire.upload == "topk" and self.weighting.average == "parameters":
            raise ValueError("wire.upload=topk needs weighting.average=changes")
        return self

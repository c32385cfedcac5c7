"""What can happen in a run. The journal is a list of these, and the state is their sum."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

# The guard measures these parts of an update apart, since not every update carries them all.
Section: TypeAlias = Literal["shallow", "deep", "statistics"]

PAUSED = "`trisafed resume`: the run is paused"  # what a paused run says that it awaits


def trained_norm(norms: Mapping[Section, float]) -> float:
    return math.hypot(norms.get("shallow", 0), norms.get("deep", 0))


@dataclass(frozen=True)
class Task:
    id: int
    client: str
    session: str
    version: int
    deep: bool  # whether it carries every layer
    at: float
    sre: float | None
    waited: float
    groups: tuple[int, ...] = ()  # if not, the deep ones that it does carry
    length: float = 0  # the time in which its update is due, or 0 if it makes whole passes
    seconds: float = 0  # the part of that for training
    notice: str = ""
    kind: Literal["task"] = "task"


@dataclass(frozen=True)
class TaskDropped:
    client: str
    cause: Literal["skipped", "refused", "restarted", "rolled back"]
    at: float
    kind: Literal["task_dropped"] = "task_dropped"


@dataclass(frozen=True)
class Work:
    """The training behind an update."""

    passes: float = 1
    inertia: float = 0  # the share of the change that is due to momentum from earlier tasks
    steps: int = 0  # known only of a loop that can be cut short, as is what follows
    seconds: float = 0
    distances: tuple[float, ...] = ()  # moved after 1, 2, 4, ... steps, and after the last
    adaptive: bool = False  # whether the optimizer rescales gradients, as Adam does


@dataclass(frozen=True)
class Update:
    task: int
    client: str
    version: int
    examples: int
    at: float
    entropy: float | None = None
    labels: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    work: Work = Work()
    parts: tuple[tuple[int, str], ...] = ()  # group and codec
    norms: dict[Section, float] = field(default_factory=dict)
    moves: dict[int, float] = field(default_factory=dict)  # the norm of each group
    sketch: tuple[float, ...] = ()  # a few sums over its shallow layers, which show its direction
    file: str = ""
    bytes: int = 0
    lengths: tuple[int, ...] = ()  # of the pieces whose codec has no fixed size, in order
    checksums: tuple[int, ...] = ()  # of the file's pieces. Formats 1 and 2 have none.
    kind: Literal["update"] = "update"


@dataclass(frozen=True)
class Share:
    """How one update counts in its round."""

    task: int
    client: str
    examples: int
    staleness: int
    deep: bool
    bytes: int
    weight: float
    shrink: dict[Section, float]
    groups: tuple[int, ...] = ()
    began: float | None = None  # when its task was granted. Format 1 lacks this and the next.
    arrived: float | None = None
    trained: float | None = None  # the seconds between those two that went on steps
    limited: str = ""  # why the guard limited it
    is_outlier: bool = False  # whether it is far larger than the others
    distrusted: bool = False  # whether its client's example count is no longer believed


@dataclass(frozen=True)
class RoundOpened:
    """In a private run: somebody is connected, so the round's clock starts."""

    at: float
    kind: Literal["round_opened"] = "round_opened"


@dataclass(frozen=True)
class RoundClosed:
    round: int
    at: float
    seconds: float  # since training began
    cause: str
    shares: tuple[Share, ...]  # in client order
    damping: float  # the share of its step that the round takes
    metrics: dict[str, float]
    activated: tuple[Task, ...]
    inertia: float = 0  # the weighted mean of its updates'
    epsilon: float | None = None  # the privacy spent so far, in a private run
    noise: float = 0  # its standard deviation in the gradient
    noise_key: str = field(default="", repr=False)  # a secret, which the history leaves out
    restores: int | None = None  # for a roll-back: the round whose model this version is
    bytes_up: int = 0  # in the whole run so far
    bytes_down: int = 0
    kind: Literal["round_closed"] = "round_closed"


@dataclass(frozen=True)
class Ended:
    reason: str
    deliver_best: bool
    at: float
    caveats: tuple[str, ...] = ()  # whose work is not in the model in full
    kind: Literal["ended"] = "ended"


@dataclass(frozen=True)
class Restarted:
    at: float
    kind: Literal["restarted"] = "restarted"


@dataclass(frozen=True)
class Paused:
    paused: bool  # or resumed
    at: float
    kind: Literal["paused"] = "paused"


Fact: TypeAlias = (
    Task | TaskDropped | Update | RoundOpened | RoundClosed | Ended | Restarted | Paused
)

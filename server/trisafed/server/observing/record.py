"""The one reader of a run's record, for a live, finished or killed run of any format."""

import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from trisafed.server.storage.database import Database
from trisafed.server.storage.folder import Folder

Json: TypeAlias = dict[str, Any]

SOURCES = ("server", "clients")  # of scores, with the one that decides first
STATES = ("silent", "late", "uploading", "training", "idle", "gone")
PAGE = 500
_SILENT_SECONDS = 4
# What rows of formats 1 and 2 lack.
_CLIENT: Json = dict.fromkeys(("task_seconds", "speed", "error_time")) | {
    "refused": False,
    "failures": 0,
    "limited": "",
    "stood_still": False,
    "recovered": False,
}


class Record:
    """The run at one instant. Times are on the run's clock, which stands while it is not served."""

    def __init__(self, database: Database, running: bool, touched: float) -> None:
        """`touched`: when the folder's own time last changed, which is a live server's pulse."""
        self._database, self.running = database, running
        self.rounds, self.rounds_back_from = database.rounds, database.rounds_back_from
        self.scores, self.score, self.activity = database.scores, database.score, database.activity
        self.run: str = database.get("run") or ""
        self.ended: Json | None = database.get("ended")
        self.best: Json | None = database.get("best")
        self.last: Json = database.last_round() or {}
        self.round: int = self.last.get("round", 0)
        self._settings: Json = database.get("settings") or {}
        live = database.get("live") or {}
        self.awaiting: str = live.get("awaiting", "") if running else ""
        self.began: float | None = (
            self.last["at"] - self.last["seconds"] if self.last else live.get("began")
        )
        self.has_declined: bool = live.get("declined", False)
        self.expects_scores: bool = running and live.get("scored", False)
        self.is_expecting: bool = running and live.get("expecting", False)
        passed = max(0, time.time() - live["time"]) if running and "time" in live else 0
        self.published: float = live.get("clock", 0)  # when clients and activity were last written
        self.now: float = max(self.published + passed, self.last.get("at", 0))
        # Those of training, which leave pauses out: each moves `began` on once it is over.
        self.seconds: float = self.last.get("seconds", 0)
        if self.began is not None:
            began = max(self.began, live.get("began") or 0)
            self.seconds = max(self.seconds, (live.get("paused_at") or self.now) - began)
        quiet = min(passed, time.time() - touched) if live.get("has_pulse") else 0
        self.silence: float = quiet if quiet > _SILENT_SECONDS else 0

    def setting(self, key: str) -> Any:
        section, _, name = key.partition(".")
        return (self._settings.get(section) or {}).get(name)

    def score_of(self, source: str, round_number: int) -> Json:
        """The metrics, or none if that round was not scored."""
        score = self.score(source, round_number)
        return score["metrics"] if score and score["round"] == round_number else {}

    @cached_property
    def clients(self) -> list[Json]:
        clients = [_CLIENT | client for client in self._database.clients()]
        for client in clients:
            if not self.running or client["state"] not in STATES:  # format 1 says "away"
                client["state"] = "gone"
        return clients

    @cached_property
    def rollback(self) -> Json | None:
        """The round of the latest one."""
        undone = self._database.get("undone")
        return None if undone is None else self.rounds(undone, 1)[0]

    @property
    def deployed(self) -> int:
        """The round of the model that users get: the last, or at the end perhaps the best."""
        is_best = self.ended and self.ended["deliver_best"]
        return int(self.best["round"]) if self.best and is_best else self.round

    @cached_property
    def latest_scores(self) -> dict[str, Json | None]:
        """Those of that model, or else of the last scored one that led to it."""
        return {source: self._latest_score(source) for source in SOURCES}

    def _latest_score(self, source: str) -> Json | None:
        score: Json | None = self.score(source, self.deployed)
        if score and (back := self.rollback) and score["round"] < back["round"] <= self.deployed:
            score = self.score(source, back["restores"])
            # An earlier round may have been undone by an earlier roll-back.
            return score if score and score["round"] == back["restores"] else None
        return score

    @cached_property
    def model(self) -> "Model":
        return Model(self._database.get("layout") or ())


class Model:
    """What the stored layout says about sizes."""

    def __init__(self, layout: Sequence[Json]) -> None:
        sizes = [
            sum(_count(slot["tensor"]) for slot in group["slots"]) * _width(group["dtype"])
            if group["role"] not in ("frozen", "local")
            else 0
            for group in layout
        ]
        self.bytes = sum(sizes)  # of all that training changes, with no loss
        self._deep = {index: sizes[index] for index, group in enumerate(layout) if group["deep"]}
        self._shallow = self.bytes - sum(self._deep.values())
        self._layers = {
            index: layout[index]["slots"][0]["tensor"]["name"].rsplit(".", 1)[0]
            for index in self._deep
        }

    def carried(self, share: Mapping[str, Any]) -> float:
        """How much of the model an update covers."""
        if share["deep"] or not self.bytes:
            return 1
        deep = sum(self._deep[index] for index in share.get("groups", ()))
        return (self._shallow + deep) / self.bytes

    def deep_layers(self, share: Mapping[str, Any]) -> list[str]:
        """The deep layers in an update that does not have them all."""
        return [self._layers[index] for index in share.get("groups", ())]


def _count(tensor: Json) -> int:
    return int(math.prod(tensor["shape"])) * (2 if tensor["dtype"].startswith("complex") else 1)


def _width(dtype: str) -> int:
    return int(re.sub(r"\D", "", dtype) or 8) // 8


@contextmanager
def read(state: Path, is_closed: bool = False) -> Iterator[Record]:
    """Be brief: an open record keeps a live server from trimming its write-ahead log.

    `is_closed`: the server has closed the run, although it may still hold the lock.
    """
    with (
        closing(Database(state, read_only=True)) as database,
        database.transaction(durable=False),
    ):
        running = not is_closed and Folder(state).is_served()
        yield Record(database, running, state.stat().st_mtime)


def describe_privacy(epsilon: float, budget: float | None) -> str:
    return f"ε {epsilon:.3g}{f' of {budget:g}' if budget else ''} spent"


def describe_scope(shares: Sequence[Mapping[str, Any]]) -> str:
    full = sum(share["deep"] for share in shares)
    if full == len(shares):
        return "all layers" if shares else ""
    if full:
        return f"all layers from {full} of {len(shares)}"
    if any(share.get("groups") for share in shares):
        return "shallow and some deep layers"
    return "shallow layers"


def summarize(closed: Mapping[str, Any]) -> Json:
    """A round's record as the figures that logs, curves and tables show."""
    shares = closed["shares"]
    return {
        "round": closed["round"],
        "seconds": closed["seconds"],
        "cause": closed["cause"],
        "updates": len(shares),
        "scope": describe_scope(shares),
        "staleness": sum(share["staleness"] for share in shares) / len(shares) if shares else None,
        "step": closed["damping"] if shares else None,
        "bytes_up": closed["bytes_up"],
        "bytes_down": closed["bytes_down"],
        "epsilon": closed.get("epsilon"),
        "metrics": closed["metrics"],
    }

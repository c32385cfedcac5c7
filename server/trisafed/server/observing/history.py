"""A whole run's curves and each client's totals, read once, in memory that rounds do not grow."""

import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from trisafed.server.observing.measures import decider, usable
from trisafed.server.observing.record import PAGE, SOURCES, Json, Record, summarize
from trisafed.server.observing.trend import Reading, Trend

_POINTS = 256
_MOST_SERIES = 64  # clients name the metrics
_READ_SECONDS = 0.3
_MORE_DATA = 1.25  # times the examples, from which a score is not compared with earlier ones

# For each series, the sum, count, lowest and highest of its values.
Bucket: TypeAlias = dict[str, list[float]]


class Curve:
    """Series over rounds. Whenever there are too many points, neighbours are merged."""

    def __init__(self) -> None:
        self.round = -1
        self._names: dict[str, None] = {}
        self._buckets: list[Bucket] = []
        self._width = 1
        self._recent: deque[Mapping[str, float]] = deque(maxlen=_POINTS // 2)

    def add(self, round_number: int, seconds: float, values: Mapping[str, float | None]) -> None:
        self.round = round_number
        point = {"round": round_number, "seconds": seconds}
        for name, value in values.items():
            if value is not None and (name in self._names or len(self._names) < _MOST_SERIES):
                self._names[name], point[name] = None, value
        self._recent.append(point)
        if len(self._buckets) == _POINTS and self._buckets[-1]["round"][1] == self._width:
            pairs = zip(self._buckets[::2], self._buckets[1::2], strict=True)
            self._buckets, self._width = [_merge(*pair) for pair in pairs], self._width * 2
        if self._buckets and self._buckets[-1]["round"][1] < self._width:
            _merge(self._buckets[-1], _bucket(point))
        else:
            self._buckets.append(_bucket(point))

    def columns(self, recent_since: int | None) -> Json:
        """Each series as the mean, lowest and highest value at each point, or only the value."""
        buckets, is_merged = self._buckets, self._width > 1
        if recent_since is not None:
            buckets = [_bucket(point) for point in self._recent if point["round"] > recent_since]
            is_merged = False
        series = {}
        for name in self._names:
            cells = [bucket.get(name) for bucket in buckets]
            series[name] = {"mean": [cell and cell[0] / cell[1] for cell in cells]}
            for key, index in (("low", 2), ("high", 3)) if is_merged else ():
                series[name][key] = [cell and cell[index] for cell in cells]
        axes = {name: [bucket[name][3] for bucket in buckets] for name in ("round", "seconds")}
        return axes | {"series": series}


def _bucket(point: Mapping[str, float]) -> Bucket:
    return {name: [value, 1, value, value] for name, value in point.items()}


def _merge(first: Bucket, second: Bucket) -> Bucket:
    for name, other in second.items():
        if (cell := first.setdefault(name, other)) is not other:
            cell[0] += other[0]
            cell[1] += other[1]
            if other[2] < cell[2]:
                cell[2] = other[2]
            if other[3] > cell[3]:
                cell[3] = other[3]
    return first


@dataclass
class Totals:
    influence: float = 0  # its weights times their rounds' steps, without rounds that were undone
    weight: float | None = None  # this and the next are those of its last update
    staleness: int | None = None


class History:
    def __init__(self, record: Record) -> None:
        self._basis, self.round, self.updates = _basis(record), 0, 0
        self.rounds = Curve()
        self.scores = {source: Curve() for source in SOURCES}
        self.clients: defaultdict[str, Totals] = defaultdict(Totals)
        self.rollbacks: list[Json] = []
        self.is_complete = False
        self._trends: dict[tuple[str, str], Trend] = {}  # by source and metric
        self._examples = dict.fromkeys(SOURCES, 0)
        self._judged_from = 0

    def follows(self, record: Record) -> bool:
        """Not so for another run, an earlier backup of this one, or another deciding metric."""
        return _basis(record) == self._basis and record.round >= self.round

    def reading(self, source: str, metric: str | None) -> Reading | None:
        """Which way it has gone since the latest roll-back."""
        trend = self._trends.get((source, metric or ""))
        return trend.reading if trend else None

    def catch_up(self, record: Record) -> None:
        """Reads for a moment only. Call it again while `is_complete` is false."""
        deadline = time.monotonic() + _READ_SECONDS
        if record.rollback and record.rollback["round"] != self._judged_from:
            self._judged_from, self._trends = record.rollback["round"], {}
        self.is_complete = False
        while not self.is_complete and time.monotonic() < deadline:
            self.is_complete = True
            for closed in record.rounds(self.round, PAGE):
                self._add_round(closed, record)
                self.is_complete = False
            for source, curve in self.scores.items():
                for score in record.scores(source, curve.round, PAGE):
                    curve.add(score["round"], score["seconds"], _named(score["metrics"]))
                    self._follow(source, score, record)
                    self.is_complete = False

    def fedavg_bytes(self, record: Record) -> int:
        """For each of the same updates, the whole model down and up, with no loss."""
        return 2 * self.updates * record.model.bytes

    def _add_round(self, closed: Json, record: Record) -> None:
        row, shares = summarize(closed), closed["shares"]
        if (target := closed.get("restores")) is not None:
            self._roll_back(target, record)
            self.rollbacks.append({"round": row["round"], "seconds": row["seconds"], "to": target})
        for share in shares:
            totals = self.clients[share["client"]]
            totals.influence += share["weight"] * row["step"]
            totals.weight, totals.staleness = share["weight"], share["staleness"]
        self.round, self.updates = row["round"], self.updates + len(shares)
        values = {
            "bytes": row["bytes_up"] + row["bytes_down"],
            "fedavg_bytes": self.fedavg_bytes(record),
            "carried": sum(map(record.model.carried, shares)) / len(shares) if shares else None,
            "staleness": row["staleness"],
            "epsilon": row["epsilon"],
        }
        self.rounds.add(row["round"], row["seconds"], values | _named(row["metrics"]))
        self._follow("training", row, record)

    def _follow(self, source: str, report: Json, record: Record) -> None:
        if report["round"] < self._judged_from:
            return
        metrics = usable(report)
        name, sign, _ = decider(record, source, report)
        if not (name and sign and name in metrics):
            return
        if (source, name) not in self._trends:
            if len(self._trends) == _MOST_SERIES:
                return
            self._trends[source, name] = Trend(sign)
        trend = self._trends[source, name]
        # A newcomer's data makes the score worse, and the model better.
        if report.get("examples", 0) > _MORE_DATA * self._examples.get(source, 0):
            self._examples[source] = report["examples"]
            trend.start_afresh()
        trend.add(report["round"], metrics[name])

    def _roll_back(self, target: int, record: Record) -> None:
        before, after = (_ancestors(version, self.rollbacks) for version in (self.round, target))
        for number in before ^ after:
            (closed,) = record.rounds(number - 1, 1)
            for share in closed["shares"]:
                influence = share["weight"] * summarize(closed)["step"]
                self.clients[share["client"]].influence += influence * (number in after or -1)


def _basis(record: Record) -> tuple[object, ...]:
    return record.run, record.setting("evaluation.metric"), record.setting("evaluation.goal")


def _ancestors(version: int, rollbacks: Sequence[Json]) -> set[int]:
    """The rounds whose updates are in a version."""
    rounds: set[int] = set()
    for rollback in reversed(rollbacks):
        if rollback["round"] <= version:
            rounds.update(range(rollback["round"] + 1, version + 1))
            version = rollback["to"]
    return rounds | set(range(1, version + 1))


def _named(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """Apart from our own series, whatever users call their metrics."""
    return {f"metric:{name}": value for name, value in metrics.items()}

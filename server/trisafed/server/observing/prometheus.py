"""The run in Prometheus's format. No label names a client, so the series do not grow with them."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from trisafed.server.observing.causes import is_blocked
from trisafed.server.observing.record import STATES, Record, read, summarize

_MOST_METRICS = 32  # clients name them, and could name new ones in each round


class Metrics(Collector):
    def __init__(self, state: Path) -> None:
        self._state = state
        self._names: set[str] = set()
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> list[Metric]:
        with read(self._state) as record:
            return [*_counters(record), *_gauges(record), self._scores(record)]

    def _scores(self, record: Record) -> Metric:
        family = GaugeMetricFamily(
            "trisafed_metric", "The latest value of each metric.", labels=["source", "name"]
        )
        for source, report in (record.latest_scores | {"training": record.last}).items():
            for name, value in sorted((report or {}).get("metrics", {}).items()):
                if len(self._names) < _MOST_METRICS:
                    self._names.add(name)
                if name in self._names:
                    family.add_metric([source, name], value)
        return family


def _counters(record: Record) -> Iterator[Metric]:
    yield CounterMetricFamily("trisafed_rounds", "Closed rounds.", record.round)
    for key, what in (("updates", "Accepted updates."), ("discarded", "Refused or lost updates.")):
        yield CounterMetricFamily(f"trisafed_{key}", what, sum(c[key] for c in record.clients))
    traffic = CounterMetricFamily("trisafed_bytes", "Models and updates.", labels=["direction"])
    for direction in ("up", "down"):
        traffic.add_metric([direction], record.last.get(f"bytes_{direction}", 0))
    yield traffic


def _gauges(record: Record) -> Iterator[Metric]:
    last = summarize(record.last) if record.last else {}
    is_open = record.began is not None and not record.ended
    age = record.seconds - last.get("seconds", 0) if is_open else None
    gauges = {
        "running": ("1 while a server holds the folder.", record.running),
        "ended": ("1 once the run is over.", bool(record.ended)),
        "blocked": (
            "1 if too few clients can send an update to close the round.",
            is_blocked(record),
        ),
        "round_age_seconds": ("Of the open round.", age),
        "staleness_rounds": ("The mean of the last round's updates.", last.get("staleness")),
        "epsilon": ("The privacy spent.", last.get("epsilon")),
        "epsilon_budget": ("The privacy that may be spent.", record.setting("privacy.epsilon")),
    }
    for name, (what, value) in gauges.items():
        if value is not None:
            yield GaugeMetricFamily(f"trisafed_{name}", what, value)
    counts = Counter(client["state"] for client in record.clients)
    clients = GaugeMetricFamily("trisafed_clients", "Clients by state.", labels=["state"])
    for state in STATES:
        clients.add_metric([state], counts[state])
    yield clients

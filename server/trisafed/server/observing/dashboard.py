"""All that the dashboard's page shows, cut down to a size that does not depend on the run's."""

from collections import Counter
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from trisafed.server.observing.history import History, Totals
from trisafed.server.observing.record import STATES, Json, Record, read, summarize
from trisafed.server.observing.timeline import timeline
from trisafed.server.observing.verdict import judge, main_metric

_CLIENTS_A_PAGE = 20
_ROUNDS_A_PAGE = 10
_RECENT_ROUNDS = 100
_SHARES_SHOWN = 6
_ROLLBACKS_SHOWN = 100

Column = Literal[
    "name", "state", "examples", "sre", "weight", "staleness", "share", "updates", "error"
]


class Query(BaseModel):
    recent: bool = False
    search: str = Field("", max_length=64)
    sort: Column | None = None
    page: int = Field(0, ge=0)
    last: int | None = Field(None, ge=1, lt=2**62)  # the newest round to show, if not the latest
    span: int = Field(30, ge=1, le=300)  # the timeline's rounds


class Dashboard:
    """For one thread at a time."""

    def __init__(self, state: Path) -> None:
        self._state, self._history = state, History()

    def view(self, query: Query) -> Json:
        with read(self._state) as record:
            if not self._history.follows(record):
                self._history = History(record.run)
            history = self._history
            history.catch_up(record)
            clients = _clients(record, history, query)
            names = [client["name"] for client in clients["rows"]]
            since = record.round - _RECENT_ROUNDS if query.recent else None
            curves = history.scores | {"training": history.rounds}
            rounds = record.rounds_back_from(query.last or record.round, _ROUNDS_A_PAGE)
            return {
                "name": self._state.resolve().name,
                "complete": history.is_complete,
                "verdict": judge(record, history),
                "summary": _summary(record, history),
                "curves": {source: curve.columns(since) for source, curve in curves.items()},
                "rollbacks": history.rollbacks[-_ROLLBACKS_SHOWN:],
                "clients": clients,
                "timeline": timeline(record, names, query.last, query.span),
                "rounds": [_round(closed, record) for closed in rounds],
            }


def _summary(record: Record, history: History) -> Json:
    last = record.last
    return {
        "running": record.running,
        "awaiting": record.awaiting,
        "round": record.round,
        "rounds": record.setting("stop.rounds"),
        "seconds": last.get("seconds", 0),
        "updates": history.updates,
        "metric": main_metric(record),
        "best": record.best,
        "states": Counter(client["state"] for client in record.clients),
        "bytes_up": last.get("bytes_up", 0),
        "bytes_down": last.get("bytes_down", 0),
        "fedavg_bytes": history.fedavg_bytes(record) if history.is_complete else None,
        "epsilon": last.get("epsilon"),
        "budget": record.setting("privacy.epsilon"),
    }


def _clients(record: Record, history: History, query: Query) -> Json:
    influence = sum(totals.influence for totals in history.clients.values()) or 1
    rows: list[Json] = []
    search, newcomer = query.search.lower(), Totals()
    for client in record.clients:
        if search in client["name"].lower():
            totals = history.clients.get(client["name"], newcomer)
            share = max(0, totals.influence / influence)
            rows.append(
                client | {"weight": totals.weight, "staleness": totals.staleness, "share": share}
            )
    # The shorter name first, so that device-2 comes before device-10.
    rows.sort(key=lambda row: (row["name"].rstrip("0123456789"), len(row["name"]), row["name"]))
    # Of a large fleet, the first page shows those in trouble and at work.
    sort = query.sort or ("state" if len(rows) > _CLIENTS_A_PAGE else "name")
    if sort == "state":
        rows.sort(key=lambda row: (STATES.index(row["state"]), -(row["last_round"] or 0)))
    elif sort != "name":
        rows.sort(key=lambda row: (row[sort] is not None, row[sort]), reverse=True)
    first = min(query.page, max(0, len(rows) - 1) // _CLIENTS_A_PAGE) * _CLIENTS_A_PAGE
    return {
        "page": first // _CLIENTS_A_PAGE,
        "first": first,
        "sort": sort,
        "count": len(rows),
        "rows": rows[first : first + _CLIENTS_A_PAGE],
    }


def _round(closed: Json, record: Record) -> Json:
    shares, model = closed["shares"], record.model
    heaviest = sorted(shares, key=lambda share: -share["weight"])[:_SHARES_SHOWN]
    return summarize(closed) | {
        "carried": sum(map(model.carried, shares)) / len(shares) if shares else None,
        "layers": sorted({layer for share in shares for layer in model.deep_layers(share)})[:20],
        "uploaded": sum(share["bytes"] for share in shares),
        "shares": [
            {key: share[key] for key in ("client", "weight", "staleness", "shrink")}
            for share in heaviest
        ],
    }

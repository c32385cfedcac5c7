"""All that the dashboard's page shows, cut down to a size that does not depend on the run's."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path

from pydantic import BaseModel, Field

from trisafed.server.observing import fleet
from trisafed.server.observing.causes import describe_silence, is_paused
from trisafed.server.observing.history import History
from trisafed.server.observing.measures import measures
from trisafed.server.observing.record import Json, Record, read, summarize
from trisafed.server.observing.timeline import timeline
from trisafed.server.observing.verdict import judge
from trisafed.server.observing.viewers import LONGEST_WAIT

_ROUNDS_A_PAGE = 10
_RECENT_ROUNDS = 100
_SHARES_SHOWN = 6
_ROLLBACKS_SHOWN = 100
_CLOSED_BY = {"count": "enough updates", "timer": "deadline", "end": "the run ended"}


class Query(BaseModel):
    recent: bool = False
    search: str = Field("", max_length=64)
    sort: fleet.Column | None = None
    descending: bool = False
    keep: str = ""  # the clients that hold their places, with commas, which no name has
    page: int = Field(0, ge=0)
    last: int | None = Field(None, ge=1, lt=2**62)  # the newest round to show, if not the latest
    span: int = Field(30, ge=1, le=300)  # the timeline's rounds
    viewer: str = Field("", max_length=64)
    wait: int = Field(0, ge=0, le=LONGEST_WAIT)


class Dashboard:
    """For one thread at a time."""

    def __init__(self, state: Path) -> None:
        self._state = state
        self._history: History | None = None

    def view(self, query: Query, is_closed: bool = False) -> Json:
        with read(self._state, is_closed) as record:
            if not (self._history and self._history.follows(record)):
                self._history = History(record)
            history = self._history
            history.catch_up(record)
            rows = fleet.matching(record, history, query.search)
            rows = fleet.in_order(rows, query.sort, query.descending)
            clients = fleet.page_of(rows, query.page, query.keep.split(","))
            names = [client["name"] for client in clients["rows"]]
            since = record.round - _RECENT_ROUNDS if query.recent else None
            curves = history.scores | {"training": history.rounds}
            rounds = record.rounds_back_from(query.last or record.round, _ROUNDS_A_PAGE)
            return {
                "name": self._state.resolve().name,
                "complete": history.is_complete,
                "closed": is_closed,
                "verdict": asdict(judge(record, history)),
                "summary": _summary(record, history),
                "curves": {source: curve.columns(since) for source, curve in curves.items()},
                "rollbacks": history.rollbacks[-_ROLLBACKS_SHOWN:],
                "clients": clients,
                "timeline": timeline(record, names, query.last, query.span),
                "rounds": [_round(closed, record) for closed in rounds],
            }


def _summary(record: Record, history: History) -> Json:
    last, states = record.last, Counter(client["state"] for client in record.clients)
    is_waiting = states.total() > states["gone"] if record.ended else not is_paused(record)
    return {
        "running": record.running,
        "ended": bool(record.ended),
        "silence": describe_silence(record.silence) if record.silence else "",
        "awaiting": record.awaiting if is_waiting else "",
        "takes_invites": not record.setting("server.insecure"),
        "round": record.round,
        "rounds": record.setting("stop.rounds"),
        "seconds": last.get("seconds", 0),
        "updates": history.updates,
        "metric": _metric(record),
        "states": states,
        "bytes_up": last.get("bytes_up", 0),
        "bytes_down": last.get("bytes_down", 0),
        "fedavg_bytes": history.fedavg_bytes(record) if history.is_complete else None,
        "epsilon": last.get("epsilon"),
        "budget": record.setting("privacy.epsilon"),
    }


def _metric(record: Record) -> Json | None:
    if not (main := next(iter(measures(record)), None)):
        return None
    best = record.best if record.best and record.best["source"] == main.source else None
    # The loss breaks near ties, so the best model need not have the best value.
    value = best["metrics"].get(main.name) if best else None
    is_ahead = value is not None and (main.value is None or main.sign * (value - main.value) > 0)
    return {
        "source": main.source,
        "name": main.name,
        "value": main.value,
        "is_share": main.is_share,
        "round": main.round,
        "is_delivered": bool(record.ended) and main.round == record.deployed,
        "best": value if is_ahead else None,
        "best_round": best and best["round"],
    }


def _closed_by(closed: Json) -> str:
    if closed["cause"] != "nobody left":  # to wait for
        return str(_CLOSED_BY.get(closed["cause"], closed["cause"]))
    asked = {task["client"] for task in closed["activated"]}
    missing = len(asked - {share["client"] for share in closed["shares"]})
    return f"all but {missing} answered" if missing else "all answered"


def _round(closed: Json, record: Record) -> Json:
    shares, model = closed["shares"], record.model
    heaviest = sorted(shares, key=lambda share: -share["weight"])[:_SHARES_SHOWN]
    return summarize(closed) | {
        "closed_by": _closed_by(closed),
        "carried": sum(map(model.carried, shares)) / len(shares) if shares else None,
        "layers": sorted({layer for share in shares for layer in model.deep_layers(share)})[:20],
        "uploaded": sum(share["bytes"] for share in shares),
        "shares": [
            {key: share[key] for key in ("client", "weight", "staleness", "shrink")}
            for share in heaviest
        ],
    }

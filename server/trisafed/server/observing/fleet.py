"""A page of the table of clients."""

from collections.abc import Sequence
from typing import Literal

from trisafed.server.observing.history import History, Totals
from trisafed.server.observing.record import STATES, Json, Record

_CLIENTS_A_PAGE = 20
_NO_INFLUENCE = 1e-9  # less is what rounding leaves of rounds that were undone

Column = Literal[
    "name",
    "state",
    "examples",
    "task_seconds",
    "speed",
    "sre",
    "weight",
    "staleness",
    "share",
    "updates",
    "error",
]


def matching(record: Record, history: History, search: str) -> list[Json]:
    influence = sum(t.influence for t in history.clients.values() if t.influence > _NO_INFLUENCE)
    rows, search, newcomer = [], search.lower(), Totals()
    for client in record.clients:
        if search in client["name"].lower():
            totals = history.clients.get(client["name"], newcomer)
            share = totals.influence / influence if totals.influence > _NO_INFLUENCE else 0
            rows.append(
                client | {"weight": totals.weight, "staleness": totals.staleness, "share": share}
            )
    return rows


def in_order(rows: Sequence[Json], sort: Column | None, descending: bool) -> list[Json]:
    """Ties are in the order of names, and empty cells come last either way."""
    # The shorter name first, so that device-2 comes before device-10.
    rows = sorted(rows, key=lambda r: (r["name"].rstrip("0123456789"), len(r["name"]), r["name"]))
    if sort is None:
        return sorted(rows, key=_urgency) if len(rows) > _CLIENTS_A_PAGE else rows
    if sort == "name":
        return rows[::-1] if descending else rows
    filled = [row for row in rows if row[sort] is not None]
    filled.sort(
        key=lambda r: STATES.index(r[sort]) if sort == "state" else r[sort], reverse=descending
    )
    return filled + [row for row in rows if row[sort] is None]


def _urgency(row: Json) -> int:
    """Nothing that changes with every task, or the rows would never keep still."""
    return 2 if row["state"] == "gone" else row["state"] != "silent" and not row["refused"]


def page_of(rows: Sequence[Json], page: int, keep: Sequence[str]) -> Json:
    """The clients in `keep` are on the screen, and hold their places whatever their figures do."""
    page = min(page, max(0, len(rows) - 1) // _CLIENTS_A_PAGE)
    first = page * _CLIENTS_A_PAGE
    due = [row["name"] for row in rows[first : first + _CLIENTS_A_PAGE]]
    by_name = {row["name"]: row for row in rows}
    shown = [name for name in dict.fromkeys([*keep, *due]) if name in by_name][: len(due)]
    return {
        "page": page,
        "first": first,
        "count": len(rows),
        "is_in_order": shown == due,
        "rows": [by_name[name] for name in shown],
    }

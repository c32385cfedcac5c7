"""A lane for each client: what it was doing during some rounds."""

import math
from collections.abc import Sequence

from trisafed.server.observing.record import Json, Record

_MOST_CHANGES = 1000  # in one lane


def timeline(record: Record, names: Sequence[str], last: int | None, span: int) -> Json:
    """`span` rounds up to `last`, or up to now. Times are seconds since training began."""
    rounds = record.rounds_back_from(last or record.round, span + 1)[::-1]
    began = record.now if record.began is None else record.began
    start = began if not rounds or rounds[0]["round"] == 1 else rounds[0]["at"]
    end = rounds[-1]["at"] if rounds and (last or record.ended) else record.now
    implied = _implied_by(rounds)
    lanes = []
    for name in names:
        changes = record.activity(name, start, end, _MOST_CHANGES)
        recorded_since = changes[0][0] if changes else math.inf
        earlier = sorted(change for change in implied.get(name, ()) if change[0] < recorded_since)
        changes = [*earlier[-_MOST_CHANGES:], *changes]
        ends = [*(at for at, _ in changes[1:]), end]
        spans = [
            [round(max(at, start) - began, 4), round(until - began, 4), state]
            for (at, state), until in zip(changes, ends, strict=False)
            if state != "idle" and until > max(at, start)
        ]
        lanes.append({"name": name, "spans": spans})
    closes = [[closed["round"], closed["seconds"], not closed["shares"]] for closed in rounds]
    return {"start": start - began, "end": end - began, "closes": closes, "lanes": lanes}


def _implied_by(rounds: Sequence[Json]) -> dict[str, set[tuple[float, str]]]:
    """Format 1 kept no activity, but its rounds say when tasks were granted, and when counted."""
    granted = {task["id"]: task["at"] for closed in rounds for task in closed["activated"]}
    changes: dict[str, set[tuple[float, str]]] = {}
    for closed in rounds:
        for share in closed["shares"]:
            began = share.get("began") or granted.get(share["task"], 0)
            lane = changes.setdefault(share["client"], set())
            lane |= {(began, "training"), (share.get("arrived") or closed["at"], "idle")}
    return changes

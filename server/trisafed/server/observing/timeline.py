"""A lane for each client: what it was doing during some rounds."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias

from trisafed.server.observing.record import Json, Record

_MOST_CHANGES = 1000  # in one lane
_SHORTEST_PAUSE = 0.01  # seconds

# A time on the run's clock, and the seconds of training by then, which leave pauses out.
Mark: TypeAlias = tuple[float, float]


def timeline(record: Record, names: Sequence[str], last: int | None, span: int) -> Json:
    """`span` rounds up to `last`, or up to now. Times are seconds of training."""
    last = last or _last_with_activity(record)
    rounds = record.rounds_back_from(last or record.round, span + 1)[::-1]
    marks = [(closed["at"], closed["seconds"]) for closed in rounds]
    if not (rounds and (last or record.ended)):
        marks.append((record.now, record.seconds))
    is_from_the_start = not rounds or rounds[0]["round"] == 1
    start, end = 0 if is_from_the_start else marks[0][0], marks[-1][0]
    implied = _implied_by(rounds)
    lanes = {name: _changes(record, name, start, end, implied.get(name, set())) for name in names}
    if is_from_the_start:
        tasks = (at for changes in lanes.values() for at, state in changes if state == "training")
        start = min([marks[0][0] - marks[0][1], *tasks])
        marks.insert(0, (start, 0))
    return {
        "start": marks[0][1],
        "end": marks[-1][1],
        "closes": [[c["round"], c["seconds"], c.get("restores") is not None] for c in rounds],
        "pauses": [
            [a[1], b[1], paused]
            for a, b in pairwise(marks)
            if (paused := (b[0] - a[0]) - (b[1] - a[1])) > _SHORTEST_PAUSE
        ],
        "lanes": [{"name": name, "spans": _spans(lane, marks)} for name, lane in lanes.items()],
    }


def _last_with_activity(record: Record) -> int | None:
    """Activity is written twice a second, so short rounds can be ahead of it. None if none is."""
    number = record.round
    while record.running and number:
        (closed,) = record.rounds(number - 1, 1)
        if closed["at"] <= record.published:
            return number if number < record.round else None
        number -= 1
    return None


def _changes(
    record: Record, name: str, start: float, end: float, implied: set[tuple[float, str]]
) -> list[tuple[float, str]]:
    changes = record.activity(name, start, end, _MOST_CHANGES)
    recorded_since = changes[0][0] if changes else math.inf
    earlier = sorted(change for change in implied if change[0] < recorded_since)
    return [*earlier[-_MOST_CHANGES:], *changes]


def _spans(changes: Sequence[tuple[float, str]], marks: Sequence[Mark]) -> list[list[object]]:
    """Each is where it begins and ends, the state, and how long that really lasted."""
    start, end = marks[0][0], marks[-1][0]
    return [
        [_place(max(at, start), marks), _place(until, marks), state, round(until - at, 4)]
        for (at, state), (until, _) in pairwise([*changes, (end, "")])
        if state != "idle" and until > max(at, start)
    ]


def _place(at: float, marks: Sequence[Mark]) -> float:
    """A round that was paused is squeezed into the time for which it trained."""
    after = bisect_right(marks, (at, math.inf))
    if after == len(marks):
        return round(marks[-1][1], 4)
    (a_at, a), (b_at, b) = marks[after - 1], marks[after]
    return round(a + (b - a) * (at - a_at) / (b_at - a_at), 4)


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

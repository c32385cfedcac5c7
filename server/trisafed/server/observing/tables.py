"""A run's history as CSV."""

import csv
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from trisafed.server.observing.record import PAGE, SOURCES, Json, Record, read, summarize

_ROUND = "round seconds cause updates scope staleness step bytes_up bytes_down"
_UPDATE = "round seconds client examples weight staleness shrunk carried bytes task_seconds"
# Also after a semicolon or a tab, at which some spreadsheets split a line whatever its quotes.
_FORMULA = re.compile(r"""(^|[;,\t\r\n])(?=[\s"]*[=+\-@])""")


def write_csv(state: Path, out: TextIO, updates: bool = False) -> None:
    """A row for each round, or for each update that was in one."""
    with read(state) as record:
        last = record.round
    columns = dict.fromkeys((_UPDATE if updates else _ROUND).split())
    for row in () if updates else _rows(state, last, _round_rows):
        columns |= dict.fromkeys(row)  # a metric may turn up in any round
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    for row in _rows(state, last, _update_rows if updates else _round_rows):
        writer.writerow(_cell(row.get(column)) for column in columns)


def _rows(
    state: Path, last: int, rows_of: Callable[[Record, list[Json]], Iterator[Json]]
) -> Iterator[Json]:
    done = 0
    while done < last:
        with read(state) as record:
            rounds = [closed for closed in record.rounds(done, PAGE) if closed["round"] <= last]
            rows = list(rows_of(record, rounds))
        yield from rows
        done = rounds[-1]["round"]


def _round_rows(record: Record, rounds: list[Json]) -> Iterator[Json]:
    for row in map(summarize, rounds):
        reports = {source: record.score_of(source, row["round"]) for source in SOURCES}
        for source, metrics in (reports | {"training": row.pop("metrics")}).items():
            row |= {f"{source}_{name}": value for name, value in metrics.items()}
        if (epsilon := row.pop("epsilon")) is not None:
            row |= {"epsilon": epsilon, "epsilon_budget": record.setting("privacy.epsilon")}
        yield row


def _update_rows(record: Record, rounds: list[Json]) -> Iterator[Json]:
    for closed in rounds:
        for share in closed["shares"]:
            is_timed = share.get("began") is not None
            yield share | {
                "round": closed["round"],
                "seconds": closed["seconds"],
                "shrunk": min(share["shrink"].values(), default=None),
                "carried": record.model.carried(share),
                "task_seconds": share["arrived"] - share["began"] if is_timed else None,
            }


def _cell(value: object) -> object:
    return _FORMULA.sub(r"\1'", value) if isinstance(value, str) else value

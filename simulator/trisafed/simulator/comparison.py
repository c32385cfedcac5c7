"""Contenders side by side, over several seeds."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import TypeAlias

from trisafed.common.text import spreadsheet_text
from trisafed.simulator.result import Result

Results: TypeAlias = Mapping[str, Sequence[Result]]  # by contender, then by seed


def metric_of(results: Results) -> str:
    return next(iter(results.values()))[0].metric


def spread(values: Sequence[float | None], digits: str) -> str:
    """The mean and the standard deviation. A run that never got there spoils the mean."""
    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return f"{fmean(known):{digits}} in {len(known)} of {len(values)}" if known else "never"
    return f"{fmean(known):{digits}}" + (f" ± {stdev(known):{digits}}" if len(known) > 1 else "")


def table(results: Results, target: float | None) -> str:
    """In Markdown."""
    metric = metric_of(results)
    scale, digits, sign = (100, ".1f", "%") if metric == "accuracy" else (1, ".4g", "")
    most = max(fmean(run.final.bytes_up for run in runs) for runs in results.values())
    size, unit = (1e6, "MB") if most >= 1e6 else (1e3, "kB")
    title = f"final {metric}, {sign}" if sign else f"final {metric}"
    header = ["", title, "swing", "rounds", f"{unit} up", f"{unit} down"]
    if target is not None:
        header += [f"{what} to {scale * target:g}{sign}" for what in ("seconds", "rounds", unit)]
    rows = [header, ["---"] * len(header)]
    for name, runs in results.items():
        finals = [run.final.metrics.get(metric) for run in runs]
        row = [
            name.replace("|", "\\|"),
            spread([final and scale * final for final in finals], digits),
            f"{scale * fmean(run.swing for run in runs):#.2g}",
            f"{fmean(run.final.round for run in runs):.0f}",
            f"{fmean(run.final.bytes_up for run in runs) / size:.1f}",
            f"{fmean(run.final.bytes_down for run in runs) / size:.1f}",
        ]
        if target is not None:
            points = [run.reached(target) for run in runs]
            row.append(spread([p.seconds if p else None for p in points], ".0f"))
            row.append(spread([p.round if p else None for p in points], ".0f"))
            row.append(spread([p.traffic / size if p else None for p in points], ".1f"))
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def write_csv(results: Results, target: float | None, folder: Path) -> None:
    """summary.csv has a row for each run, and curves.csv one for each score."""
    summary, curves = [], []
    for name, runs in results.items():
        for seed, run in enumerate(runs):
            key = {"name": name, "seed": seed}
            summary.append(key | run.summary(target))
            curves += [key | point.row() for point in run.curve]
    for path, rows in ((folder / "summary.csv", summary), (folder / "curves.csv", curves)):
        columns = list(dict.fromkeys(column for row in rows for column in row))
        with path.open("w", newline="", encoding="utf-8") as file:
            lines: list[Sequence[object]] = [
                columns,
                *([row.get(column) for column in columns] for row in rows),
            ]
            csv.writer(file).writerows(map(spreadsheet_text, line) for line in lines)

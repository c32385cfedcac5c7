"""A comparison's scores against time, bytes and rounds."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, PercentFormatter

from trisafed.simulator.comparison import Results, metric_of
from trisafed.simulator.result import Point

AXES: dict[str, tuple[str, Callable[[Point], float]]] = {
    "time": ("virtual seconds", lambda point: point.seconds),
    "bytes": ("bytes, up and down", lambda point: point.traffic),
    "rounds": ("rounds", lambda point: point.round),
}


def plot(results: Results, target: float | None, against: list[str], path: Path) -> None:
    """A panel for each of `against`. Lines are means over seeds, and bands their range."""
    figure = Figure((1.8 + 4.6 * len(against), 4), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(against), sharey=True, squeeze=False)[0]
    metric = metric_of(results)
    for axes, name in zip(panels, against, strict=True):
        lines = _draw(axes, results, metric, AXES[name][1])
        _mark(axes, name)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if target is not None:
            lines.append(axes.axhline(target, color="grey", linewidth=0.8, linestyle=":"))
    if metric == "accuracy":
        panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    panels[0].set_ylabel(metric, parse_math=False)
    _zoom(panels[0], results, metric)
    labels = list(results) if target is None else [*results, "target"]
    legend = figure.legend(lines, labels, loc="outside right upper", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path)


def _mark(axes: Axes, name: str) -> None:
    axes.set_xlabel(AXES[name][0])
    if name == "bytes":
        axes.set_xscale("log")
        axes.minorticks_off()
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(LogLocator(subs=(1,) if high > 500 * low else (1, 3)))
        axes.xaxis.set_major_formatter(EngFormatter("B"))
    elif name == "rounds":
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))


def _draw(
    axes: Axes, results: Results, metric: str, place: Callable[[Point], float]
) -> list[Line2D]:
    lines = []
    for number, runs in enumerate(results.values()):
        curves = [
            np.array([(place(p), p.metrics.get(metric, np.nan)) for p in run.scores]).T
            for run in runs
        ]
        xs = min(curves, key=lambda curve: curve[0][-1])[0]
        ys = np.array([np.interp(xs, x, y) for x, y in curves])
        colour = colormaps["tab10"](number % 10)
        style = "o" if xs[0] == xs[-1] else "-" if number < 10 else "--"
        lines += axes.plot(xs, ys.mean(0), style, color=colour)
        axes.fill_between(xs, ys.min(0), ys.max(0), color=colour, alpha=0.12, linewidth=0)
    return lines


def _zoom(axes: Axes, results: Results, metric: str) -> None:
    """The first scores are far off, and would leave no room to tell the later ones apart."""
    runs = [run for some in results.values() for run in some]
    later = [
        p.metrics[metric]
        for run in runs
        for p in run.curve[len(run.curve) // 12 :]
        if metric in p.metrics
    ]
    if later and (room := (max(later) - min(later)) / 20):
        axes.set_ylim(min(later) - room, max(later) + room)

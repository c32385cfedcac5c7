"""One comparison as a picture."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.exchange.catalogue import SYSTEMS
from benchmarks.exchange.report import figure, succeeded, title

_PANELS = {
    "Seconds a round": "round_seconds",
    "Server's peak memory, MiB": "server_mib",
    "MB a round": "megabytes",
}


def _colour(system: str) -> str:
    if system.startswith("trisafed"):
        return "#1769aa"
    return "#8d949b" if SYSTEMS[system].peer else "#d3d7db"


def plot(runs: list[dict], path: Path) -> None:
    heading, runs = title(runs), succeeded(runs)
    systems = [run["system"] for run in runs]
    picture = Figure((10, 1.1 + 0.33 * len(runs)), dpi=150, layout="constrained")
    picture.suptitle(f"Model: {heading}. Less is better.", x=0.01, ha="left", weight="bold")
    panels = picture.subplots(1, len(_PANELS), sharey=True)
    for axes, (label, key) in zip(panels, _PANELS.items(), strict=True):
        values = [run[key] for run in runs]
        bars = axes.barh(range(len(runs)), values, color=list(map(_colour, systems)))
        axes.bar_label(bars, list(map(figure, values)), padding=3)
        axes.set_title(label, loc="left", size=11)
        axes.set_xticks([])
        axes.margins(x=0.2, y=0.02)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(runs)), systems)
    panels[0].invert_yaxis()
    picture.savefig(path)

"""Results as Markdown. A run is a dict: its case, with its result or its `failure`."""

from benchmarks.exchange.catalogue import SYSTEMS
from benchmarks.exchange.systems.workload import model_mib

_FIGURES = {
    "seconds a round": "round_seconds",
    "server CPU seconds": "server_cpu_seconds",
    "server MiB": "server_mib",
    "while serving": "serving_mib",
    "client MiB": "client_mib",
    "MB a round": "megabytes",
}


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def markdown(header: list[str], rows: list[list[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def title(runs: list[dict]) -> str:
    models = " and ".join(dict.fromkeys(run["model"] for run in runs))
    link = f", links of {runs[0]['link']:g} Mbit/s" if runs[0]["link"] else ""
    return f"{models}, {runs[0]['clients']} clients{link}"


def succeeded(runs: list[dict]) -> list[dict]:
    return [run for run in runs if "failure" not in run]


def report(comparisons: dict[str, list[dict]]) -> str:
    sections = []
    for runs in comparisons.values():
        sections += [f"### {title(runs)}", _table(runs)]
        if runs[0]["model"] == "huge":
            sections.append(_beyond_imports(succeeded(runs)))
    if rows := _headlines(comparisons):
        sections += ["### Headline ratios", markdown(["figure", "of", "over", "ratio"], rows)]
    return "\n\n".join(sections)


def _table(runs: list[dict]) -> str:
    first, rows = next(iter(succeeded(runs)), {}), []
    for run in runs:
        name = run["system"]
        if any(other["model"] != run["model"] for other in runs):
            name += f", {run['model']}"
        if "failure" in run:
            rows.append([name, f"failed: {run['failure'].splitlines()[0]}"])
            continue
        cells = [
            figure(run[key])
            + (f" ({figure(run[key] / first[key])}×)" if first[key] and run is not first else "")
            for key in _FIGURES.values()
        ]
        rows.append([name, *cells])
    return markdown(["system", *_FIGURES], rows)


def _beyond_imports(runs: list[dict]) -> str:
    rows = [
        [run["system"]]
        + [
            figure((run[f"{role}_mib"] - run[f"{role}_imports_mib"]) / model_mib(run["model"]))
            for role in ("server", "client")
        ]
        for run in runs
        if run["server_imports_mib"]
    ]
    return markdown(["model sizes held beyond imports", "server", "client"], rows)


def _headlines(comparisons: dict[str, list[dict]]) -> list[list[str]]:
    """Each is one run's figure over another's. "peer" is the peer that does best in it."""

    def best(key, comparison, name):
        runs = [
            run
            for run in succeeded(comparisons.get(comparison, []))
            if name in (run["system"], run["model"], SYSTEMS[run["system"]].peer and "peer")
        ]
        return min(runs, key=lambda run: run[key], default=None)

    rows = []
    for label, *sides in (
        ("seconds a round", ("large", "peer"), ("large", "trisafed")),
        ("seconds a round", ("large", "peer"), ("large", "trisafed-default")),
        ("MB a round", ("large", "peer"), ("large", "trisafed-default")),
        ("server MiB", ("large", "peer"), ("large", "trisafed")),
        ("while serving", ("large", "peer"), ("large", "trisafed")),
        ("server MiB", ("large-32", "peer"), ("large-32", "trisafed")),
        ("server MiB", ("large-32", "trisafed"), ("large", "trisafed")),
        ("while serving", ("large-32", "trisafed"), ("large", "trisafed")),
        ("seconds a round", ("small", "flower"), ("small", "trisafed")),
        ("seconds a round", ("shaped", "flower"), ("shaped", "trisafed-default")),
        ("seconds a round", ("tensors", "tiny-tensors"), ("tensors", "few-tensors")),
        ("seconds a round", ("medium", "peer"), ("medium", "trisafed")),
    ):
        key = _FIGURES[label]
        top, bottom = (best(key, *side) for side in sides)
        if top and bottom:
            names = [f"{run['system']}: {title([run])}" for run in (top, bottom)]
            rows.append([label, *names, figure(top[key] / bottom[key])])
    return rows

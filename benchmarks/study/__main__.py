"""Run the experiments of docs/results.md and docs/privacy.md, and print their tables.

python -m benchmarks.study                     all of them. The same --out resumes
python -m benchmarks.study default 'attack-*'  some
"""

import argparse
from fnmatch import fnmatchcase
from itertools import chain, islice
from pathlib import Path

from rich.progress import track

from benchmarks.study import experiments, rivals
from trisafed.simulator import Machines
from trisafed.simulator.comparison import spread, table
from trisafed.simulator.plots import plot
from trisafed.simulator.trials import run_trials

DATA = ("fashion-mnist", "mnist", "cifar10")


def run(chosen, options):
    plans = {name: experiment.trials() for name, experiment in chosen.items()}
    trials = [trial for plan in plans.values() for some in plan.values() for trial in some]
    machines = Machines(options.workers, options.ray, options.device)
    results = iter(
        list(track(run_trials(trials, options.out / "runs", machines), total=len(trials)))
    )
    return {
        name: {row: list(islice(results, len(some))) for row, some in plan.items()}
        for name, plan in plans.items()
    }


def report(name, scenario, results, folder):
    print(f"\n### {name}\n\n{table(results, scenario.target)}")
    for row, runs in results.items() if scenario.drift else ():
        points = [run.reached(scenario.target, after=scenario.drift.at) for run in runs]
        waits = [point and point.seconds - scenario.drift.at for point in points]
        print(f"{row}: recovers in {spread(waits, '.0f')} s")
    against = ["rounds"] if name.startswith(("paper", "basic")) else ["time", "bytes"]
    plot(results, scenario.target, against, folder / f"{name}.png")


def print_merits(search, results):
    for label, (result,) in results.items():
        print(f"{label}: {rivals.merit(result, search.scenario):.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"])
    for name in DATA:
        parser.add_argument(f"--{name}", dest=name, default=name, help="a copy on disk")
    parser.add_argument("--out", type=Path, default=Path("trisafed-study"))
    parser.add_argument("--workers", type=int)
    parser.add_argument("--ray")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    data = {name: vars(options)[name] for name in DATA}

    def wanted(named):
        return {n: e for n, e in named if any(fnmatchcase(n, p) for p in options.patterns)}

    makers = ("paper", "central", "basic", "against_rivals", "ablations", "attacks", "privacy")
    chosen = wanted(chain.from_iterable(getattr(experiments, name)(data) for name in makers))
    if "search-whole-passes" not in options.patterns:
        chosen.pop("search-whole-passes", None)
    for name, fleet in wanted((f"race-{fleet}", fleet) for fleet in experiments.RACES).items():
        search = experiments.search(
            data, fleet, experiments.RACES[fleet][0] * 2 / 3, rivals.EQUAL_TIME
        )
        tried = run({"search": search}, options)["search"]
        print_merits(search, tried)
        chosen[name] = experiments.race(data, fleet, rivals.winners(search, tried))
    for name, results in run(chosen, options).items():
        if name.startswith("search"):
            print_merits(chosen[name], results)
        report(name, chosen[name].scenario, results, options.out)


if __name__ == "__main__":
    main()

"""python -m benchmarks.tasks: prints the table of docs/quality.md."""

import argparse
import itertools
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.tasks.problems import PROBLEMS
from benchmarks.tasks.run import run
from trisafed.common.text import byte_count

_FORMATS = {"accuracy": ".1%", "mae": ".0f", "loss": ".4f"}


def measure(jitter, case):
    with tempfile.TemporaryDirectory(prefix="trisafed-tasks-") as folder:
        result = run(*case, jitter, Path(folder))
    print(*case, json.dumps(result), file=sys.stderr, flush=True)
    return result


def cell(results):
    scores, form = [result["score"] for result in results], _FORMATS[results[0]["metric"]]
    return f"{fmean(scores):{form}} ({min(scores):{form}} to {max(scores):{form}})"


def traffic(results):
    return byte_count(round(fmean(result["bytes_up"] + result["bytes_down"] for result in results)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--sites", nargs="+", type=int, default=[3, 8])
    parser.add_argument(
        "--methods",
        nargs="+",
        default=["trisafed", "fedavg", "central"],
        help="central, or a preset with any settings, as in trisafed,layers.phase=1",
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[11, 12, 13])
    parser.add_argument(
        "--jitter", type=float, default=1, help="make each task up to this many times as long"
    )
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    options = parser.parse_args()

    rows = list(itertools.product(options.problems, options.sites))
    cases = [
        (*row, *rest) for row in rows for rest in itertools.product(options.methods, options.seeds)
    ]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        found = dict(zip(cases, pool.map(partial(measure, options.jitter), cases), strict=True))

    federated = [method for method in options.methods if method != "central"]
    header = ["problem", "sites", "metric", *options.methods, *(f"{m} traffic" for m in federated)]
    lines = [header, ["---"] * len(header)]
    for row in rows:
        runs = {m: [found[*row, m, seed] for seed in options.seeds] for m in options.methods}
        metric = runs[options.methods[0]][0]["metric"]
        lines.append(
            [*row, metric, *map(cell, runs.values()), *(traffic(runs[m]) for m in federated)]
        )
    for line in lines:
        print("|", " | ".join(map(str, line)), "|")


if __name__ == "__main__":
    main()

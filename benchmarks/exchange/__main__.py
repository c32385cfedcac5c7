"""Time synchronous rounds with no training in them, on TrisaFed and its peers. Linux only.

python -m benchmarks.exchange                                  the whole set
python -m benchmarks.exchange --only large shaped              some comparisons
python -m benchmarks.exchange trisafed flower --only large     some systems in them
python -m benchmarks.exchange flower --model small --link 100  a case of your own
"""

import argparse
import json
import os
import sys
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks.exchange.catalogue import SYSTEMS
from benchmarks.exchange.comparisons import COMPARISONS
from benchmarks.exchange.measure import FEWEST_ROUNDS, Case, measure
from benchmarks.exchange.report import report, succeeded
from benchmarks.exchange.systems.workload import SHAPES

OWN_CASE = {"model": "large", "clients": 8, "rounds": 10, "link": None}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("systems", nargs="*", help=", ".join(SYSTEMS))
    parser.add_argument("--only", nargs="+", choices=COMPARISONS)
    parser.add_argument("--json", type=Path, help="write the results here, after each run")
    parser.add_argument("--resume", action="store_true", help="keep the good runs in --json")
    parser.add_argument("--plot", type=Path, help="draw the first comparison (PNG or SVG)")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each run")
    own = parser.add_argument_group("a case of your own")
    own.add_argument("--model", choices=SHAPES)
    own.add_argument("--clients", type=int)
    own.add_argument("--rounds", type=int)
    own.add_argument("--link", type=float, metavar="MBIT", help="each client's rate, each way")
    options = parser.parse_args()
    options.own = {key: value for key in OWN_CASE if (value := vars(options)[key]) is not None}
    for name in set(options.systems) - set(SYSTEMS):
        parser.error(f"unknown system {name}; choose from {', '.join(SYSTEMS)}")
    if options.own and options.only:
        parser.error("give --only, or a case of your own")
    for key, least in (("rounds", FEWEST_ROUNDS), ("clients", 1), ("link", 0.1)):
        if options.own.get(key, least) < least:
            parser.error(f"--{key} must be at least {least}")
    if options.resume and not (options.json and options.json.exists()):
        parser.error("--resume needs the --json file of an earlier run")
    if not choose(options):
        parser.error("none of those systems is in those comparisons")
    return options


def choose(options: argparse.Namespace) -> dict[str, list[Case]]:
    systems = options.systems or list(SYSTEMS)
    if options.own:
        return {"own": [Case(system, **OWN_CASE | options.own) for system in systems]}
    return {
        name: cases
        for name in options.only or COMPARISONS
        if (cases := [case for case in COMPARISONS[name] if case.system in systems])
    }


def attempt(case: Case, timeout: float) -> dict:
    began = time.monotonic()
    try:
        outcome = asdict(measure(case, timeout))
    except Exception as error:  # one system's failure must not cost the others' results
        outcome = {"failure": f"{type(error).__name__}: {error}"}
    seconds = time.monotonic() - began
    print(f"{case} took {seconds:.0f} s", outcome.get("failure", ""), file=sys.stderr)
    return asdict(case) | outcome | {"wall_seconds": seconds}


def main() -> None:
    options = parse_arguments()
    if options.plot:  # now, so that a missing matplotlib does not show only at the end
        from benchmarks.exchange.plot import plot
    results = json.loads(options.json.read_text())["comparisons"] if options.resume else {}
    for name, cases in choose(options).items():
        runs = results.setdefault(name, [])
        for case in cases:
            same = [run for run in runs if asdict(case).items() <= run.items()]
            if not succeeded(same):
                place = runs.index(same[0]) if same else len(runs)
                runs[place : place + 1] = [attempt(case, options.timeout)]
            if options.json:
                saved = {"cores": len(os.sched_getaffinity(0)), "comparisons": results}
                options.json.write_text(json.dumps(saved, indent=1) + "\n")
    print(report(results))
    if options.plot:
        plot(next(iter(results.values())), options.plot)
    sys.exit(any("failure" in run for runs in results.values() for run in runs))


if __name__ == "__main__":
    main()

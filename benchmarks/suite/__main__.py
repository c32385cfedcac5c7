"""Compare the default preset with stock presets and pooled training, for the same virtual time.

python -m benchmarks.suite                           all but the costly. The same --out resumes
python -m benchmarks.suite 'raw-*' lora              some problems
python -m benchmarks.suite --half tuning --again 'default*'
python -m benchmarks.suite --against default --methods unguarded=trisafed,weighting.guard=false
"""

import argparse
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.suite.benchmark import HELD_OUT, TUNING
from benchmarks.suite.methods import METHODS, parse_method
from benchmarks.suite.problems import PROBLEMS
from benchmarks.suite.report import table
from benchmarks.suite.runner import Trial, play_all
from trisafed.common.errors import TrisaFedError


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("problems", nargs="*", metavar="PATTERN")
    add("--half", choices=(TUNING, HELD_OUT))
    add("--costly", action="store_true", help="with the costly problems, which run only if named")
    add("--list", action="store_true", help="describe the problems, and run nothing")
    add("--methods", nargs="+", default=list(METHODS), help="or name=preset[,plain][,key=value]...")
    add("--against", metavar="METHOD", help="mark the methods that are better or worse than this")
    add("--again", action="append", default=[], metavar="PATTERN", help="repeat these methods")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--workers", type=int, help="processes; one for each core if unset")
    add("--out", type=Path, default=Path("trisafed-study/suite"))
    return parser.parse_args()


def matches(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def choose_problems(arguments):
    for pattern in arguments.problems:
        if not any(fnmatchcase(name, pattern) for name in PROBLEMS):
            raise TrisaFedError(f"no problem matches '{pattern}': there are {', '.join(PROBLEMS)}")
    chosen = []
    for name, problem in PROBLEMS.items():
        if matches(name, arguments.problems or ["*"]) and arguments.half in (None, problem.half):
            is_wanted = arguments.costly or arguments.list or name in arguments.problems
            if is_wanted or not problem.is_costly:
                chosen.append(problem)
            else:
                print(f"{name} is left out: name it, or give --costly", file=sys.stderr)
    if not chosen:
        raise TrisaFedError("that leaves no problem to run")
    return chosen


def choose_methods(arguments):
    methods = {method.name: method for method in map(parse_method, arguments.methods)}
    if arguments.against and arguments.against not in methods:
        if arguments.against not in METHODS:
            raise TrisaFedError(f"--against takes a method's name, not '{arguments.against}'")
        return [METHODS[arguments.against], *methods.values()]
    return list(methods.values())


def main(arguments):
    problems, methods = choose_problems(arguments), choose_methods(arguments)
    if arguments.list:
        for problem in problems:
            print(f"{problem.name:16} {problem.half:9} {problem.description}")
        return
    for method in methods:
        method.settings(problems[0])  # so that a mistyped key fails before any run
    seeds, folder = dict.fromkeys(arguments.seeds), arguments.out
    trials = [Trial(p.name, method, seed) for p in problems for method in methods for seed in seeds]
    due = [t for t in trials if matches(t.method.name, arguments.again) or not t.kept(folder)]
    progress = (
        "{problem}, {method[name]}, seed {seed}: {score}"
        " ({rounds} rounds, {updates} updates, {cpu_seconds} CPU s)"
    )
    for done, record in enumerate(play_all(due, folder, arguments.workers), 1):
        print(f"{done}/{len(due)}", progress.format(**record), file=sys.stderr)
    scores = {problem.name: {method.name: [] for method in methods} for problem in problems}
    for trial in trials:
        scores[trial.problem][trial.method.name].append(trial.kept(folder)["score"])
    print(table(problems, scores, arguments.against))


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except TrisaFedError as error:
        sys.exit(f"error: {error}")

"""What users wait for, beside `import torch` in the same run. Each figure is a median."""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks.crowd.fleet import Fleet
from benchmarks.crowd.server import ENVIRONMENT, TRISAFED, Server, large
from benchmarks.exchange.report import figure, markdown
from benchmarks.waits.training import training
from trisafed.server.storage.database import Database

Timings = Iterator[tuple[str, float]]
IMPORT_TORCH = "import torch"


def run(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), env=ENVIRONMENT, text=True)


def timed(*command: object) -> float:
    began = time.perf_counter()
    run(*command)
    return time.perf_counter() - began


def commands(folder: Path, repeats: int) -> Timings:
    with Server(folder / "state", "small") as server:
        for _ in range(repeats):
            yield "trisafed --help", timed(*TRISAFED, "--help")
            yield "trisafed status", timed(*TRISAFED, "status", "--state", server.state)


def starting(folder: Path, repeats: int) -> Timings:
    """A new run with the default settings, TLS included, and its first client."""
    for model in ("small", "large"):
        for repeat in range(repeats):
            with Server(folder / f"{model}-{repeat}", model) as server:
                yield f"server start-up, {model}", server.seconds_to_serve
                invite = server.state.with_suffix(".invite")
                run(*TRISAFED, "invite", "device", "--state", server.state, "--out", invite)
                launched = time.time()
                output = run(sys.executable, "-m", "benchmarks.waits.join", model, invite)
                called, got_task = map(float, output.split())
                yield f"joining, {model}: from launch to the first task", got_task - launched
                yield f"joining, {model}: from Client() to the first task", got_task - called


def fill_journal(server: Server) -> int:
    """Stops one round short of the second snapshot, and returns the rounds left to replay.

    One update a round is the worst case, since each then takes a step of the optimizer.
    """
    with closing(Database(server.state)) as database:

        def snapshot_round() -> int:
            return database.get("snapshot")["state"]["version"]

        def goes_on(task) -> bool:
            return not snapshot_round() or task.round < 2 * snapshot_round()

        asyncio.run(Fleet(server.address, large()).device("device", goes_on))
        return database.last_round()["round"] - snapshot_round()


def recovery(folder: Path, repeats: int) -> Timings:
    """The large model, after kill -9 with the journal at its fullest."""
    for wire, preset in (("lossless", "fedavg"), ("default formats", "trisafed")):
        state, flags = folder / preset, ("--insecure", "--preset", preset)
        with Server(state, "large", *flags) as server:
            case = f"large, {wire}, {fill_journal(server)} rounds in the journal"
        for _ in range(repeats):
            yield f"export, {case}", timed(*TRISAFED, "export", state, folder / "out.safetensors")
            with Server(state, "large", *flags) as server:
                yield f"restart, {case}", server.seconds_to_serve


PARTS = {part.__name__: part for part in (commands, starting, recovery, training)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="write every timing here")
    options = parser.parse_args()
    samples = defaultdict(list)
    for name in options.only:
        for _ in range(options.repeats):
            samples[IMPORT_TORCH].append(timed(sys.executable, "-c", IMPORT_TORCH))
        with tempfile.TemporaryDirectory() as folder:
            for label, seconds in PARTS[name](Path(folder), options.repeats):
                samples[label].append(seconds)
    if options.json:
        options.json.write_text(json.dumps(samples, indent=1) + "\n")
    medians, rows = {label: median(values) for label, values in samples.items()}, []
    for label, seconds in medians.items():
        plain = label.replace("built-in trainer", "plain loop")
        beside = figure(seconds / medians[plain]) if plain != label else ""
        rows.append([label, figure(seconds), figure(seconds / medians[IMPORT_TORCH]), beside])
    print(markdown(["wait", "seconds", "× import torch", "× plain loop"], rows))


if __name__ == "__main__":
    main()

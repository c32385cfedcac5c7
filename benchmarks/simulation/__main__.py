"""Time `trisafed simulate` beside Flower's simulation, from the command's start to its end.

Both run synchronous, lossless FedAvg on the demo's CNN, on all cores. Linux only.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.exchange.catalogue import TORCH, Peer
from benchmarks.exchange.processes import Gauge, Tree
from benchmarks.exchange.report import figure, markdown
from trisafed.common.data.sources import open_source

FLOWER = Peer("flwr[simulation]==1.42.0", TORCH)
WORKS = [
    {"devices": 100, "slots": 10, "examples": 64, "rounds": 50},
    {"devices": 100, "slots": 10, "examples": 600, "rounds": 15},
    {"devices": 1000, "slots": 100, "examples": 32, "rounds": 10},
]
WHOLE_FLEET = "devices = 10000\nseconds = 120\nscore_every = 50\npartition.examples = 32\n"


def measure(command, folder, **environment):
    """Seconds, the peak memory of all its processes, and the final accuracy."""
    began, gauge, log = time.monotonic(), Gauge(), folder / "log"
    with Tree(command, os.environ | environment, log) as tree:
        while tree.root.poll() is None:
            gauge.sample(tree.processes())
            time.sleep(0.2)
        seconds = time.monotonic() - began
        tree.require_no_failure()
    print(f"{seconds:.0f} s: {command[1:4]}", file=sys.stderr)
    (line,) = (line for line in log.read_text().splitlines() if line.startswith('{"accuracy"'))
    return seconds, gauge.peak_mib, json.loads(line)


def ours(scenario, folder, *flags):
    (path := folder / "scenario.toml").write_text(scenario)
    command = [sys.executable, "-m", "trisafed.cli", "simulate", "--json", "--scenario", path]
    return measure([*command, *flags], folder)


def compare(work, folder):
    scenario = """
        devices = {devices}
        rounds = {rounds}
        score_every = 1e9
        partition.examples = {examples}
        settings = {{ schedule.concurrency = {slots}, train.epochs = 1, train.lr = 0.05 }}
    """.format(**work)
    yield "trisafed", ours(scenario, folder, "--preset", "fedavg")
    script, task = Path(__file__).with_name("with_flower.py"), work | {"folder": str(folder)}
    # Without this file, Ray asks cloud metadata addresses, even with usage stats off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    quiet = {
        "HOME": str(folder),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    for api in ("start_simulation", "run_simulation"):
        command = [FLOWER.python(), script, api, json.dumps(task)]
        yield f"Flower's {api}", measure(command, folder, PYTHONPATH=str(script.parent), **quiet)


def main():
    FLOWER.python()
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), []
        for prefix, split in (("", "train"), ("test_", "test")):
            examples = open_source("sample", split=split).load(None)
            np.save(folder / f"{prefix}x.npy", examples.inputs.numpy())
            np.save(folder / f"{prefix}y.npy", examples.targets.numpy())
        for work in WORKS:
            title = "{slots} of {devices:,} devices, {examples} examples, {rounds} rounds".format(
                **work
            )
            runs = dict(compare(work, folder))
            for system, (seconds, mib, found) in runs.items():
                took = f"{figure(seconds)} ({figure(seconds / runs['trisafed'][0])}×)"
                rows.append([title, system, took, figure(mib), f"{found['accuracy']:.0%}"])
        print(markdown(["work", "system", "seconds", "MiB", "accuracy"], rows))
        seconds, mib, found = ours(WHOLE_FLEET, folder)
        print(f"\n10,000 devices: {found['updates']:,} updates, {seconds:.0f} s, {mib:.0f} MiB")


if __name__ == "__main__":
    main()

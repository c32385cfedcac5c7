"""Tasks of equal time through real processes, at sites whose speeds are 10 times apart.

python -m benchmarks.equal_time

Sites sleep out the rest of each step, so that a small machine can play them all.
"""

import argparse
import os
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import nn

from benchmarks.niid import deal
from tests.harness import Lab
from trisafed.common.data.sources import open_source
from trisafed.common.supervised import split, standard_loss
from trisafed.server.storage.database import Database
from trisafed.simulator.comparison import spread

SITES, BATCH, TARGET = 10, 32, 0.8
STEP_SECONDS = 0.032 * np.logspace(0, 1, SITES)  # as in the scenario `hospitals`
METHODS = {
    "default": ("trisafed", True),
    "default, plain loop": ("trisafed", False),
    "fedbuff": ("fedbuff", False),
}


def build():
    torch.optim.SGD([torch.zeros(1)])  # the first one takes a second of imports
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 64), nn.ReLU(), nn.Linear(64, 10))


def train(images, labels, step_seconds, lr, is_cut, task, model):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    loader = split(torch.randperm(len(labels)), BATCH)
    began = time.monotonic()
    for rows in task.batches(loader) if is_cut else loader:
        ends = time.monotonic() + step_seconds
        optimizer.zero_grad()
        standard_loss(
            model(torch.from_numpy(images[rows]) / 255), torch.from_numpy(labels[rows])
        ).backward()
        optimizer.step()
        time.sleep(max(0, ends - time.monotonic()))
    print(time.monotonic() - began)
    task.submit(len(labels))


def play(lab, options, preset, is_cut, seed):
    """The seconds to the target, the final accuracy, and the share of the time that sites train."""
    data, rng = open_source(options.data).load(None), np.random.default_rng(seed)
    flags = ("--preset", preset, "--min-clients", SITES, "--eval-data", options.data)
    server = lab.server(
        "benchmarks.equal_time:build", *flags, settings={"stop.seconds": options.seconds}
    )
    hands = deal(data.targets.numpy()[:30_000], "Dirichlet 0.5", rng)
    lr = 0.05 if preset == "trisafed" else 0.2  # the rate that the study finds for FedBuff
    sites = [
        server.client(
            f"site-{number}",
            build,
            partial(train, data.inputs[rows].numpy(), data.targets[rows].numpy(), step, lr, is_cut),
        )
        for number, (rows, step) in enumerate(
            zip(hands, rng.permutation(STEP_SECONDS), strict=True)
        )
    ]
    assert server.wait(options.seconds + 90) == 0, server.log
    with closing(Database(server.state)) as database:
        scores = [(s["seconds"], s["metrics"]["accuracy"]) for s in database.scores("server")]
    reached = next(
        (at for n, (at, _) in enumerate(scores) if all(a >= TARGET for _, a in scores[n : n + 3])),
        None,
    )
    busy = fmean(sum(map(float, site.out.split())) for site in sites) / options.seconds
    return reached, 100 * scores[-1][1], 100 * busy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="fashion-mnist", help="or a copy on disk")
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # the sites share the cores, on which idle threads spin
    print("| | seconds to 80% | final accuracy, % | time spent training, % |\n|---|---|---|---|")
    for name in options.methods:
        runs = []
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder:
                lab = Lab(Path(folder))
                try:
                    runs.append(play(lab, options, *METHODS[name], seed))
                finally:
                    for process in lab.processes:
                        process.kill()
        cells = [spread(column, ".1f") for column in zip(*runs, strict=True)]
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()

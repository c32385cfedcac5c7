"""The default on NIID-Bench's five splits of Fashion-MNIST, beside the best published figures.

python -m benchmarks.niid
"""

import argparse
from functools import cache
from statistics import fmean

import numpy as np
import torch
from torch import nn

from trisafed.common.data.examples import select
from trisafed.common.models import channels_last
from trisafed.common.settings import Data
from trisafed.common.supervised import score
from trisafed.simulator import Machines, Problem, Scenario, simulate
from trisafed.simulator.comparison import spread
from trisafed.simulator.problem import load_data
from trisafed.simulator.repeatable import seed_all
from trisafed.simulator.workers import workers

SITES = CLASSES = 10
HELD_OUT = 2000  # training examples, by which the default chooses its model
# Flower's baseline: the best round of FedAvg, FedProx, SCAFFOLD or FedNova, after 500 epochs.
PUBLISHED = {
    "IID": 89.4,
    "Dirichlet 0.5": 88.4,
    "3 labels": 83.0,
    "2 labels": 78.1,
    "1 label": 32.7,
}


def lenet():
    model = nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, CLASSES)),
    )
    channels_last(model)
    return model


def shares(split, rng):
    """Each class's share at each site."""
    if split == "IID":
        return np.full((CLASSES, SITES), 1 / SITES)
    if split.startswith("Dirichlet"):
        return rng.dirichlet([0.5] * SITES, CLASSES)
    held = np.eye(CLASSES)
    for site in range(SITES):
        others = np.delete(np.arange(CLASSES), site)
        held[rng.choice(others, int(split[0]) - 1, replace=False), site] = 1
    return held / held.sum(axis=1, keepdims=True)


def deal(labels, split, rng):
    hands = []
    for label, own in enumerate(shares(split, rng)):
        rows = rng.permutation(np.flatnonzero(labels == label))
        hands.append(np.split(rows, (len(rows) * own.cumsum()[:-1]).round().astype(int)))
    return [np.concatenate(site) for site in zip(*hands, strict=True)]


class Worker:
    def __init__(self):
        self._load = cache(load_data)

    def play(self, data, split, epochs, seed):
        train, test, _ = self._load(data, None, Data(), "test")
        rng = np.random.default_rng(seed)
        held, kept = torch.from_numpy(rng.permutation(len(train))).tensor_split([HELD_OUT])
        train, validation = select(train, kept), select(train, held)
        sites = deal(train.targets.numpy(), split, rng)
        seed_all(seed)

        def evaluate(model, data):
            """The server knows no metric named `reported`, so the test data decides nothing."""
            count, metrics = score(model, data)
            return count, metrics | {"reported": 100 * score(model, test)[1]["accuracy"]}

        # An epoch takes about 7 s, so there are fewer scores than the published 50.
        scenario = Scenario(devices=SITES, score_every=epochs / 4, score_examples=HELD_OUT)
        settings = scenario.settings_for(overrides={"stop.epochs": epochs})
        problem = Problem(lenet(), train, validation, evaluate=evaluate, sites=sites)
        return simulate(
            scenario, settings, seed=seed, problem=problem, machines=Machines(workers=1)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="fashion-mnist", help="or a copy on disk")
    parser.add_argument("--splits", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--epochs", type=float, default=25)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    print("| split | published, % | best score, % | delivered, % | MB |\n|---|---|---|---|---|")
    with workers(Worker, Machines(), len(options.splits) * len(options.seeds)) as submit:
        answers = {
            split: [submit("play", options.data, split, options.epochs, s) for s in options.seeds]
            for split in options.splits
        }
        for split, runs in answers.items():
            results = [run.result() for run in runs]
            best = [max(p.metrics["reported"] for p in (*r.curve, r.final)) for r in results]
            delivered = [result.final.metrics["reported"] for result in results]
            megabytes = fmean(result.final.traffic for result in results) / 1e6
            scores = f"{spread(best, '.1f')} | {spread(delivered, '.1f')}"
            print(f"| {split} | {PUBLISHED[split]} | {scores} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()

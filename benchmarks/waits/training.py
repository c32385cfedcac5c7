"""The built-in trainer beside a plain loop, on the same model, examples and task."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from benchmarks.crowd.server import Server
from trisafed.client import Client
from trisafed.client.trainer import train
from trisafed.common.data.sources import open_source
from trisafed.common.models import DemoCnn


def cnn() -> nn.Module:
    return DemoCnn()


def mlp() -> nn.Module:
    """So small that the trainer's own cost for each batch shows."""
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))


def plain_loop(model, dataset, task) -> None:
    optimizer = torch.optim.SGD(model.parameters(), task.lr)
    for _ in range(task.epochs):
        for indices in torch.randperm(len(dataset)).split(task.batch_size):
            inputs, targets = dataset[indices]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()


def training(folder: Path, repeats: int) -> Iterator[tuple[str, float]]:
    dataset = open_source("sample").load(None)
    for build in (cnn, mlp):
        name, model = build.__name__, build()
        with Server(folder / name, f"{__name__}:{name}", "--insecure") as server:
            access = {"insecure": True, "name": "device", "state": folder}
            for task in Client(server.address, model, labels=lambda: dataset.targets, **access):
                for repeat in range(repeats + 1):
                    for label, loop in (("plain loop", plain_loop), ("built-in trainer", train)):
                        began = time.perf_counter()
                        loop(model, dataset, task)
                        if repeat:  # the first warms up
                            yield f"one epoch, {name}: {label}", time.perf_counter() - began
                break

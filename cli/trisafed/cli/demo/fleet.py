"""The demo's devices: each has a few classes, data that grows, and its own speed."""

import random
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from trisafed.client import Client
from trisafed.client.trainer import train
from trisafed.common.data.examples import Examples

_SLOWEST = 10
_STARTING_SHARE = 0.3


@dataclass(frozen=True)
class Device:
    name: str
    slowdown: float
    classes: list[int]
    indices: Tensor  # in the order in which it gathers them


def plan_fleet(targets: Tensor, count: int) -> list[Device]:
    """Deal the classes out, and split each class evenly among those that hold it."""
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    classes = targets.unique().tolist()
    fewest = -(-len(classes) // count)  # so that every class has a holder
    held, dealt = [], 0
    for _ in range(count):
        size = min(len(classes), max(fewest, rng.randint(3, 6)))
        held.append([classes[(dealt + step) % len(classes)] for step in range(size)])
        dealt += size
    portions: dict[tuple[int, int], Tensor] = {}
    for label in classes:
        holders = [number for number in range(count) if label in held[number]]
        shares = (targets == label).nonzero().flatten().tensor_split(len(holders))
        portions |= {(number, label): share for number, share in zip(holders, shares, strict=True)}
    slowdowns = [_SLOWEST ** (number / max(1, count - 1)) for number in range(count)]
    devices = []
    for number, labels in enumerate(held):
        indices = torch.cat([portions[number, label] for label in labels])
        # One class turns up late, which gives the SRE something to notice.
        arrival = (
            torch.rand(len(indices), generator=generator) + (targets[indices] == labels[-1]) / 2
        )
        name = f"device-{number + 1}"
        devices.append(Device(name, slowdowns[number], sorted(labels), indices[arrival.argsort()]))
    return devices


def run_device(
    device: Device,
    data: Examples,
    model: nn.Module,
    invite: Path,
    state: Path,
    growth_seconds: float,
) -> None:
    own = Examples(data.inputs[device.indices], data.targets[device.indices])
    started = time.monotonic()

    def gathered() -> Examples:
        share = (
            _STARTING_SHARE + (1 - _STARTING_SHARE) * (time.monotonic() - started) / growth_seconds
        )
        count = max(1, int(share * len(own)))
        return Examples(own.inputs[:count], own.targets[:count])

    def keep_pace(*_: object) -> None:
        ready_at = began + device.slowdown * (time.thread_time() - computed)
        time.sleep(max(0, ready_at - time.monotonic()))

    model.register_forward_pre_hook(keep_pace)  # at each step, so that the deadline sees it
    client = Client(invite, model, labels=lambda: gathered().targets, state=state)
    for task in client:
        examples, began, computed = gathered(), time.monotonic(), time.thread_time()
        metrics = train(model, examples, task, cancelled=lambda: client.finished)
        task.submit(len(examples) if metrics else 0, metrics)

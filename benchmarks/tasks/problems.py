"""Unlike learning problems, each with sites whose data differs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from examples import resnet as resnet_example
from torch import nn

from trisafed.cli.demo.fleet import plan_fleet
from trisafed.cli.demo.run import load_images
from trisafed.client.trainer import train
from trisafed.common.data.examples import Examples
from trisafed.common.models import DemoCnn
from trisafed.common.supervised import score

_TOPICS = ["execmodel", "formatstrings", "debugger", "import", "types", "strings", "try", "calls"]


@dataclass(frozen=True)
class Problem:
    build: Callable  # () -> model
    sites: list[Examples]
    loop: Callable  # (model, a site's data) -> a function of the task that trains one pass
    evaluate: Callable  # model -> (examples, metrics)
    metric: str
    passes: int  # over all the data
    has_classes: bool = True


def built_in_loop(model, data):
    return partial(train, model, data)


def _images(build, loop, passes, sites):
    data, test = load_images("sample")
    shares = [device.indices for device in plan_fleet(data.targets, sites)]
    parts = [Examples(data.inputs[share], data.targets[share]) for share in shares]
    return Problem(build, parts, loop, partial(score, dataset=test), "accuracy", passes)


def cnn(sites):
    """The demo's model and split: 3 to 6 of the 10 classes at each site."""
    return _images(DemoCnn, built_in_loop, 50, sites)


def resnet(sites):
    def loop(model, data):
        return lambda task: resnet_example.train(model, *data[:])

    return _images(resnet_example.build, loop, 20, sites)


def _mlp(outputs):
    hidden = [nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


def _tabular(draw, sites):
    """Sites of 300 to 900 rows, and test data that mixes them in proportion."""
    sizes = torch.linspace(300, 900, sites)[torch.randperm(sites)].int().tolist()
    parts, tests = [], []
    for site, size in enumerate(sizes):
        inputs, targets = draw(site, 9 * size)
        parts.append(Examples(inputs[:size], targets[:size]))
        tests.append(Examples(inputs[size:], targets[size:]))
    return parts, partial(score, dataset=pooled(tests))


def regression(sites):
    """Raw targets near 10,000, from features that centre elsewhere at each site."""

    def draw(site, rows):
        x = torch.randn(rows, 8) + 0.7 * torch.randn(8)
        signal = 800 * x[:, 0] + 600 * x[:, 1].sin() + 300 * x[:, 2] * x[:, 3] - 400 * x[:, 4].abs()
        return x, 10_000 + signal + 100 * torch.randn(rows)

    def loop(model, data):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

        def one_pass(task):
            for batch in torch.randperm(len(data)).split(32):
                inputs, targets = data[batch]
                optimizer.zero_grad()
                nn.functional.mse_loss(model(inputs).squeeze(1), targets).backward()
                optimizer.step()

        return one_pass

    parts, evaluate = _tabular(draw, sites)
    return Problem(partial(_mlp, 1), parts, loop, evaluate, "mae", 100, has_classes=False)


def imbalanced(sites):
    """Two classes that overlap. The rare one is 2% to 18% of a site's rows."""
    shares = torch.linspace(0.02, 0.18, sites)

    def draw(site, rows):
        labels = (torch.rand(rows) < shares[site]).long()
        return torch.randn(rows, 8) + 0.6 * labels[:, None], labels

    parts, evaluate = _tabular(draw, sites)
    return Problem(partial(_mlp, 2), parts, built_in_loop, evaluate, "accuracy", 30)


def language(sites, lr=1e-3):
    """The LoRA example, with a topic of Python's manual at each site."""
    from examples import lora  # transformers is needed for this problem alone

    texts = [lora.passages(topic, 16)[torch.randperm(16)] for topic in _TOPICS[:sites]]
    parts = [Examples(text[:8], torch.zeros(8)) for text in texts]
    evaluate = partial(lora.evaluate, tokens=torch.cat([text[8:] for text in texts]))

    def loop(model, data):
        optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
        return lambda task: lora.train(model, optimizer, data.inputs)

    return Problem(lora.build, parts, loop, evaluate, "loss", 6, has_classes=False)


def pooled(parts):
    inputs, targets = zip(*((part.inputs, part.targets) for part in parts), strict=True)
    return Examples(torch.cat(inputs), torch.cat(targets))


PROBLEMS = {
    "cnn": cnn,
    "resnet": resnet,
    "regression": regression,
    "imbalanced": imbalanced,
    "language": language,
    "language-2e-5": partial(language, lr=2e-5),
}

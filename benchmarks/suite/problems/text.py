"""Text: Python's manual and library, which differ a little by version, and made-up documents."""

import copy
import inspect
from importlib import import_module
from pydoc_data.topics import topics

import torch
from torch import nn

from benchmarks.suite.benchmark import HELD_OUT, TUNING, Benchmark, Data, fleet, made_once
from benchmarks.suite.loops import ADAM, ADAMW, OwnLoop
from benchmarks.suite.metrics import ACCURACY, LOSS
from benchmarks.suite.problems.transformer import CONTEXT, SYMBOLS, Transformer, with_adapters
from trisafed.common.data.examples import Examples

WORDS, SUBJECTS, LENGTH = 2000, 6, 16


def _passages(text, count):
    """Drawn without overlap, each with its next symbols as targets."""
    codes = torch.tensor(list(" ".join(text.split()).encode("ascii", "ignore")))
    rows = (codes - ord(" ")).clamp(0, SYMBOLS - 1).unfold(0, CONTEXT + 1, CONTEXT + 1)
    rows = rows[torch.randperm(len(rows))[:count]]
    return rows[:, :-1], rows[:, 1:]


def _by_site(texts, sizes):
    sites, tests = [], []
    for text, size in zip(texts, sizes, strict=True):
        inputs, targets = _passages(text, 2 * size)
        sites.append((inputs[:size], targets[:size]))
        tests.append((inputs[size:], targets[size:]))
    return Data.of(sites, tests)


@made_once
def manual():
    sizes = {
        "specialnames": 112,
        "compound": 112,
        "debugger": 96,
        "string-methods": 96,
        "formatstrings": 80,
        "types": 80,
        "comparisons": 64,
        "assignment": 48,
    }
    return _by_site(map(topics.get, sizes), sizes.values())


@made_once
def source_code():
    sizes = {"argparse": 176, "tarfile": 128, "ast": 96, "calendar": 48}
    return _by_site([inspect.getsource(import_module(name)) for name in sizes], sizes.values())


@made_once
def knows_the_manual():
    examples = Examples(*_passages(" ".join(topics.values()), 8000))
    return OwnLoop(ADAMW, lr=0.01, batch_size=16).pretrain(Transformer(), examples, passes=1)


@made_once
def documents():
    """Words follow Zipf's law, so a site touches few rows of the embedding, and most are rare."""
    words = (0.9 * torch.randn(SUBJECTS, WORDS)).exp() / torch.arange(20, WORDS + 20)

    def write(count, odds):
        subjects = torch.multinomial(odds, count, replacement=True)
        return torch.multinomial(words[subjects], LENGTH, replacement=True), subjects

    sizes = (16 * 4 ** torch.rand(300)).int().tolist()
    sites = [write(size, (1.5 * torch.randn(SUBJECTS)).exp()) for size in sizes]
    return Data.of(sites, [write(3000, torch.ones(SUBJECTS))])


def bag_of_words():
    bag = nn.EmbeddingBag(WORDS, 8)
    nn.init.normal_(bag.weight, std=0.1)
    return nn.Sequential(bag, nn.Linear(8, SUBJECTS))


PROBLEMS = [
    Benchmark(
        "transformer",
        "A causal transformer with AdamW, on the characters of a topic at each of eight sites",
        TUNING,
        LOSS,
        fleet(8, fastest=50, spread=2.5, seconds=80),
        manual,
        Transformer,
        OwnLoop(ADAMW, lr=0.003, batch_size=16),
    ),
    Benchmark(
        "lora",
        "LoRA adapters on a frozen transformer that knows prose, on source code at four sites",
        HELD_OUT,
        LOSS,
        fleet(4, fastest=100, spread=3, seconds=45),
        source_code,
        lambda: with_adapters(copy.deepcopy(knows_the_manual())),
        OwnLoop(ADAMW, lr=0.005, batch_size=16),
    ),
    Benchmark(
        "embeddings",
        "A bag of 2,000 words with Adam, at 300 small sites of which 20 train at once",
        TUNING,
        ACCURACY,
        fleet(300, fastest=30, spread=4, seconds=96, at_once=20),
        documents,
        bag_of_words,
        OwnLoop(ADAM, lr=0.02, batch_size=8),
    ),
]

"""TWF, IWE, MLU and the selectors, against literal answers."""

import math
import random

import pytest
from torch import nn

from trisafed.common.configuration import load_settings
from trisafed.common.settings import Layers, Selection, Weighting
from trisafed.common.tensors import describe
from trisafed.server.parts import SELECTORS
from trisafed.server.rules.facts import Work
from trisafed.server.rules.layers import deep_tensors, is_full_round
from trisafed.server.rules.selectors import Candidate, Pool
from trisafed.server.rules.weighting import Contribution, freshness, product, step_factors


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("exponential", [1, 0.735759, 0.398297]),
        ("polynomial", [1, 0.707107, 0.5]),
        ("none", [1, 1, 1]),
    ],
)
def test_twf(form, expected):
    weights = [freshness(staleness, Weighting(freshness=form)) for staleness in (0, 1, 3)]
    assert weights == pytest.approx(expected, abs=1e-6)


def test_a_very_stale_update_keeps_some_weight():
    assert freshness(10**6, Weighting(freshness="exponential")) > 0


@pytest.mark.parametrize(
    ("settings", "entropy", "expected"),
    [
        ({"information": "entropy"}, 1.5, 100 * 0.5 * 1.5),
        ({"information": "entropy"}, 0, 100 * 0.5 * 0.5),
        ({"information": "entropy", "entropy_floor": 2}, 1.5, 100 * 0.5 * 2),
        ({"information": "labels"}, 1.5, 100 * 0.5 * 4),
        ({"information": "none"}, 1.5, 100 * 0.5),
        ({"information": "entropy", "examples": False}, 1.5, 0.5 * 1.5),
    ],
)
def test_the_weight_is_examples_by_twf_by_iwe(settings, entropy, expected):
    update = Contribution("a", examples=100, staleness=3, entropy=entropy, labels=4, metrics={})
    assert product(update, Weighting(**settings)) == expected


@pytest.mark.parametrize(
    ("distances", "factor"),
    [
        ((1, 2, 4, 8, 12), 3 / 12),  # it went straight on
        ((5, 7, 9, 10, 10), 8 / 10),  # it had nearly arrived after 3 steps
        ((5, 7, 9, 8, 4), 1),
        ((0, 0, 0, 1, 2), 3 / 12),  # it gathers gradients
        ((), 3 / 12),
    ],
)
def test_a_client_that_took_more_steps_counts_by_how_much_further_it_got(distances, factor):
    works = [Work(steps=3, distances=(1, 2, 3)), Work(steps=12, distances=distances), Work()]
    assert step_factors(works) == pytest.approx([1, factor, 1])


@pytest.mark.parametrize(
    ("preset", "first", "expected"),
    [
        ("basic", 0, "........FF........FF"),
        ("paper", 0, "..F..F..F"),
        ("trisafed", 17, "FFF.F.F.F"),
        ("fedavg", 95, "FFFFFFFFF"),
    ],
)
def test_the_mlu_schedule(preset, first, expected):
    layers = load_settings(preset).layers
    rounds = range(first, first + len(expected))
    assert "".join(".F"[is_full_round(closed, layers)] for closed in rounds) == expected


def shallow_layers(model, **settings):
    specs = describe(model)
    deep = deep_tensors(specs, Layers(min_deep=0, **settings))
    return sorted({spec.name.rpartition(".")[0] for spec in specs if spec.name not in deep})


def test_in_the_papers_cnn_the_convolutions_are_shallow():
    layers = nn.Conv2d(1, 32, 5), nn.Conv2d(32, 64, 5), nn.Linear(6400, 256), nn.Linear(256, 10)
    assert shallow_layers(nn.Sequential(*layers), shallow_head=False) == ["0", "1"]
    assert shallow_layers(nn.Sequential(*layers)) == ["0", "1", "3"]
    assert shallow_layers(nn.Sequential(*layers), shallow_share=0.001) == ["0"]
    assert shallow_layers(nn.Sequential(*layers), shallow="2", deep="1") == ["0", "2", "3"]


def test_in_a_transformer_the_first_blocks_are_shallow_and_the_embedding_is_not():
    blocks = [nn.TransformerEncoderLayer(16, 2, 32) for _ in range(6)]
    shallow = shallow_layers(nn.Sequential(nn.Embedding(600, 16), *blocks, nn.Linear(16, 600)))
    assert {name[0] for name in shallow} == {"1", "2", "3", "4"}


def test_a_model_that_cannot_be_split_travels_whole():
    assert shallow_layers(nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9))) == ["0", "1"]


def ranking(selector, idle, busy=(), **settings):
    pool = Pool(idle, busy, slots=1, random=random.Random(0), settings=Selection(**settings))
    return "".join(client.name for client in SELECTORS[selector](pool))


def test_selectors():
    a, b, c = Candidate("a", 0.6, 10, 1), Candidate("b", 0.4, 10, 4), Candidate("c", 0, 100, 5)
    new = Candidate("n", math.inf, 1, 0)
    assert ranking("top_k", [a, b, c, new]) == "nabc"
    assert ranking("sre_waiting", [a, b, c, new]) == "nbac"  # 0.4 + 0.4, 0.6 + 0.1, 0 + 0.5
    assert sorted(ranking("paper", [a, b, c])) == ["a", "c"]  # n·e^SRE is 18.2, 14.9 and 100
    assert ranking("paper", [a, b, c], share=0.3) == "c"
    assert ranking("paper", [a, b], busy=[c, new]) == ""
    assert sorted(ranking("random", [a, b, c])) == ["a", "b", "c"]

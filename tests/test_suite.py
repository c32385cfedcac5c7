"""The quick form of `python -m benchmarks.suite`: one seed, and the cheaper problems."""

import pytest

from benchmarks.suite.methods import RIVALS
from benchmarks.suite.problems import PROBLEMS
from benchmarks.suite.report import lead
from benchmarks.suite.runner import run


# The least lead over the better preset. A negative one is the seeds' spread, where they are level.
@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("new-classes", 1),
        ("lora", 0.005),
        ("batch-norm", -1.5),
        ("embeddings", -1),
        ("faulty-site", 30),
    ],
)
def test_the_default_is_not_behind_the_stock_presets_with_either_loop(name, least):
    def scores(*methods):
        return [PROBLEMS[name].metric.sign * run(name, method, 0) for method in methods]

    assert min(scores("default", "default, plain loop")) - max(scores(*RIVALS)) > least


@pytest.mark.parametrize("name", ["one-giant", "five-laws"])
def test_the_default_ends_near_the_pooled_optimum_where_fedbuff_does_not(name):
    worst = max(run(name, method, 0) for method in ("default", "default, plain loop"))
    assert worst < run(name, "fedbuff", 0) / 10


def test_only_a_gap_beyond_the_seeds_spread_is_a_lead():
    leads = [lead(scores, [1, 2, 3], 1) for scores in ([4, 5, 6], [3, 4, 5], [-2, -1, 0], [None])]
    assert leads == [1, 0, -1, -1]

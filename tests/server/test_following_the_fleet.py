"""The parts of the default that follow what the fleet does: layers, turns and weights."""

import random

import pytest
import torch

from tests.models import holding
from trisafed.client import Client
from trisafed.common.settings import Selection
from trisafed.server.rules.layers import travel_rates
from trisafed.server.rules.selectors import Candidate, Pool, novelty


@pytest.mark.parametrize(
    ("moves", "rates"),
    [
        ((30, 10), (0.75, 0.25)),  # in proportion to the change
        ((10, 0), (8 / 9, 1 / 9)),  # a quarter of the mean change is the least
        ((0, 0), (0.5, 0.5)),
    ],
)
def test_layers_share_the_budget_by_their_change(moves, rates):
    found = travel_rates({0: 100, 1: 100}, dict(enumerate(moves)), budget=0.5)
    assert list(found.values()) == pytest.approx(rates)


def test_what_a_layer_cannot_use_goes_to_the_others():
    # The small layer changes 10 times as much for each value. It takes 100 of the 500 values' room.
    assert travel_rates({0: 100, 1: 900}, {0: 100, 1: 30}, 0.5) == pytest.approx({0: 1, 1: 4 / 9})


def two_deep():
    return holding(
        early=torch.zeros(128),
        busy=torch.zeros(2**16),
        calm=torch.zeros(2**16),
        head=torch.zeros(128),
    )


def test_a_layer_that_changes_more_travels_more_often(lab):
    values = {"layers.warmup": 0, "averaging.decay": 0, "wire.upload": "lossless"}
    values["optimizer.momentum"] = 0
    server, model = lab.server(two_deep, "--rounds", 41, settings=values), two_deep()
    for task in Client(model=model, **server.access("a")):
        for name, change in (("early", 1), ("busy", 3), ("calm", 1)):
            getattr(model, name).data += change
        task.submit(1)
    # The first task carries all. Of the other 40, three quarters carry one and a quarter the other.
    assert [model.early[0], model.busy[0], model.calm[0]] == [41, 3 * 31, 11]


def first_of(*idle, slots=1):
    pools = (Pool(idle, [], slots, random.Random(seed), Selection()) for seed in range(20))
    return {novelty(pool)[0].name for pool in pools}


def test_new_classes_go_first_for_a_while_and_slight_changes_do_not():
    steady = [Candidate(f"steady-{n}", 0, 100, 10) for n in range(9)]
    assert first_of(*steady, Candidate("new", 3, 100, 1)) == {"new"}
    assert first_of(*steady, Candidate("recent", 0, 100, 1, novelty=1.5)) == {"recent"}
    assert first_of(*steady, Candidate("untried", float("inf"), 100, 0)) == {"untried"}
    assert "slight" not in first_of(*steady, Candidate("slight", 0.01, 100, 1))


def test_a_client_with_most_of_the_data_is_in_every_round():
    small = [Candidate(f"small-{n}", 3, 100, 10) for n in range(9)]
    assert first_of(*small, Candidate("large", 0, 10_000, 0), slots=2) == {"large"}
    assert "larger" not in first_of(*small, Candidate("larger", 0, 1000, 0), slots=2)

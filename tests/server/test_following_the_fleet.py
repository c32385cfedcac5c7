"""The parts of the default that follow what the fleet does: layers, turns and weights."""

import random

import pytest
import torch

from tests.models import holding
from trisafed.client import Client
from trisafed.common.settings import Selection, Settings
from trisafed.server.rules.claims import Report
from trisafed.server.rules.facts import RoundClosed, Task, Update
from trisafed.server.rules.federation import Federation
from trisafed.server.rules.layers import travel_rates
from trisafed.server.rules.selectors import Candidate, Pool, novelty
from trisafed.server.rules.state import State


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
    server, model = lab.server(two_deep, "--rounds", 41, settings=values), two_deep()
    for task in Client(model=model, **server.access("a")):
        for name, change in (("early", 1), ("busy", 3), ("calm", 1)):
            getattr(model, name).data += change
        task.submit(1)
    # The first task carries all. Of the other 40, three quarters carry one and a quarter the other.
    assert [model.early[0], model.busy[0], model.calm[0]] == [41, 3 * 31, 11]


def first_of(*idle):
    pools = (Pool(idle, [], 1, random.Random(seed), Selection()) for seed in range(20))
    return {novelty(pool)[0].name for pool in pools}


def test_new_classes_go_first_for_a_while_and_slight_changes_do_not():
    steady = [Candidate(f"steady-{n}", 0, 100, 10) for n in range(9)]
    assert first_of(*steady, Candidate("new", 3, 100, 1)) == {"new"}
    assert first_of(*steady, Candidate("recent", 0, 100, 1, novelty=1.5)) == {"recent"}
    assert first_of(*steady, Candidate("untried", float("inf"), 100, 0)) == {"untried"}
    assert "slight" not in first_of(*steady, Candidate("slight", 0.01, 100, 1))


@pytest.mark.parametrize(("rounds_away", "weight"), [(1, 1 / 2), (3, 3 / 4), (50, 10 / 11)])
def test_an_update_counts_for_the_rounds_since_its_clients_last(rounds_away, weight):
    values = {"schedule": {"buffer": 2, "round_seconds": 1}, "weighting": {"guard": False}}
    rules = Federation(Settings.model_validate(values), state := State(), ())

    def play_round(*names):
        now = 10.0 * state.version
        for name in names:
            rules.arrive(name, "s", Report(1), now)
            rules.apply(task := Task(state.next_task, name, "s", state.version, True, now, 0, 0))
            rules.apply(Update(task.id, name, state.version, 1, now))
        (closed,) = rules.decide(now + 5)
        assert isinstance(closed, RoundClosed)
        rules.apply(closed)
        return closed

    play_round("fast", "slow")
    for _ in range(rounds_away - 1):
        play_round("fast")
    assert play_round("fast", "slow").shares[1].weight == pytest.approx(weight)

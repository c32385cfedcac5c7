"""The accounting, the refused settings, and the proof's premise: one client moves only its term."""

import math
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant
from torch import nn

from tests.harness import ROOT
from trisafed.common.configuration import load_settings
from trisafed.common.errors import Refused, TrisaFedError
from trisafed.common.presets import PRESETS
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.settings import Privacy, Settings
from trisafed.common.tensors import describe
from trisafed.server.learning.planning import plan_layout
from trisafed.server.rules.claims import Report
from trisafed.server.rules.facts import (
    Ended,
    Paused,
    Restarted,
    RoundClosed,
    Task,
    TaskDropped,
    Update,
)
from trisafed.server.rules.privacy import epsilon_after, federation_for, noise_multiplier
from trisafed.server.rules.state import State

PRIVATE = {"privacy.epsilon": 8, "privacy.clients": 3, "schedule.round_seconds": 10}


def delta_at(epsilon, mu):
    """Of two unit Gaussians `mu` apart: Φ(μ/2 − ε/μ) − e^ε · Φ(−μ/2 − ε/μ)."""
    above, below = (math.erfc((epsilon / mu - sign * mu / 2) / 2**0.5) / 2 for sign in (1, -1))
    return above - math.exp(epsilon) * below


@pytest.mark.parametrize(("noise", "rounds"), [(1, 1), (5, 50), (30, 200)])
def test_epsilon_agrees_with_the_formula_and_with_opacus(noise, rounds):
    epsilon = epsilon_after(rounds, Privacy(epsilon=100, noise=noise))
    assert delta_at(epsilon, math.sqrt(rounds) / noise) == pytest.approx(1e-5, rel=1e-6)
    opacus = PRVAccountant()
    opacus.history = [(noise, 1, rounds)]
    assert epsilon == pytest.approx(opacus.get_epsilon(1e-5), abs=0.02)  # it gives an upper bound


@pytest.mark.parametrize("budget", [0.001, 0.1, 8, 1000])
@pytest.mark.parametrize("rounds", [1, 50, 100_000])
def test_the_noise_makes_the_budget_last_exactly_its_rounds(budget, rounds):
    privacy = Privacy(epsilon=budget, rounds=rounds)
    assert epsilon_after(rounds, privacy) <= budget < epsilon_after(rounds + 1, privacy)


def test_another_delta_is_kept_to():
    epsilon = epsilon_after(4, Privacy(epsilon=100, noise=2, delta=0.01))
    assert delta_at(epsilon, 1) == pytest.approx(0.01, rel=1e-6)


def test_the_noise_that_the_docs_give():
    multipliers = [noise_multiplier(Privacy(epsilon=e, rounds=1)) for e in (1, 3, 8)]
    assert multipliers == pytest.approx([3.73, 1.39, 0.60], abs=0.005)


@pytest.mark.parametrize(
    "assignment",
    """schedule.synchronous=true schedule.concurrency=5 schedule.buffer=5 schedule.quorum=2
    selection.name=novelty layers.phase=2 weighting.name=my.own:weigh weighting.examples=true
    weighting.freshness=polynomial weighting.information=entropy stop.epochs=3.0
    weighting.average=parameters weighting.damping=always weighting.guard=true
    aggregation.name=median aggregation.name=trimmed_mean aggregation.name=multi_krum
    schedule.equal_time=true""".split(),  # noqa: SIM905
)
def test_a_setting_that_would_void_the_guarantee_is_refused(assignment):
    key, value = assignment.split("=")
    with pytest.raises(TrisaFedError, match=f"void the privacy guarantee: {assignment} "):
        load_settings(overrides=PRIVATE | {key: value})


def test_other_ways_to_a_run_that_only_seems_private_are_refused():
    for preset in PRESETS.keys() - {"trisafed"}:
        with pytest.raises(TrisaFedError, match="void the privacy guarantee"):
            load_settings(preset, overrides=PRIVATE)
    for missing in PRIVATE:
        with pytest.raises(TrisaFedError, match=missing):
            load_settings(overrides=PRIVATE | {missing: None})
    with pytest.raises(ValueError, match="void the privacy guarantee"):
        federation_for(Settings().model_copy(update={"privacy": Privacy(epsilon=1)}), State(), ())
    with pytest.raises(TrisaFedError, match="one round alone spends"):
        federation_for(load_settings(overrides=PRIVATE | {"privacy.noise": 0.1}), State(), ())
    settings = load_settings(overrides=PRIVATE)
    layout = plan_layout(describe(nn.BatchNorm1d(2)), settings.layers)
    with pytest.raises(TrisaFedError, match="use GroupNorm"):
        federation_for(settings, State(), layout)


def seen_by_others(script, behaviour):
    """Each step of `behaviour` says what the client "x" does with its task, if it has one."""
    settings = load_settings(overrides=PRIVATE | {"stop.seconds": 100})
    rules, seen = federation_for(settings, State(), ()), []
    now = wall = 0  # the run's clock goes back in a crash

    def commit(*facts):
        for fact in facts:
            rules.apply(fact)
            at = wall + fact.at - now
            if isinstance(fact, Task) and fact.client != "x":
                seen.append(replace(fact, at=at, waited=0))
            elif isinstance(fact, RoundClosed):
                terms = [(s.task, s.weight, s.shrink) for s in fact.shares if s.client != "x"]
                assert len(fact.shares) <= len(terms) + 1
                seen.append((fact.round, at, fact.noise, fact.epsilon, terms))
            elif isinstance(fact, Ended):
                seen.append((fact.reason, at))

    def answer(name, norm):
        if task := rules.state.tasks.get(name):
            update = Update(task.id, name, task.version, 5, now, norms={"shallow": norm})
            try:
                rules.check(update)
                commit(rules.as_stored(update))
            except Refused:
                commit(TaskDropped(name, "refused", now))

    def settle():
        while facts := rules.decide(now):
            commit(*facts)

    for (event, name), action in zip(script, behaviour, strict=False):
        if event == "arrive":
            rules.arrive(name, "session", Report(), now)
        elif event == "leave":
            rules.leave(name)
        elif event == "answer" and name != "x":
            answer(name, 2)
        elif event == "crash":
            now, rules = rules.state.clock, federation_for(settings, rules.state, ())
            commit(Restarted(now))
        elif event == "stop":
            rules.halt("stopped", deliver_best=False)
        elif event == "pause" and not rules.state.ended:
            commit(Paused(rules.state.paused_at is None, now))
        elif event == "rollback" and rules.state.version and not rules.state.ended:
            commit(*rules.roll_back(0, now))
        settle()
        if action == "skip" and "x" in rules.state.tasks:
            commit(TaskDropped("x", "skipped", now))
        elif isinstance(action, float):
            rules.report("x", Report(0, action))
            answer("x", action)
        settle()
        now, wall = now + 3, wall + 3
    return seen


EVENTS = ["arrive", "answer", "wait"] * 3 + ["leave", "leave", "crash", "pause", "rollback", "stop"]


@given(
    st.lists(st.tuples(st.sampled_from(EVENTS), st.sampled_from("xxaz")), min_size=20, max_size=50),
    st.lists(st.sampled_from(["wait", "wait", "skip", 0.5, 50.0]), min_size=52, max_size=52),
)
def test_what_one_client_does_with_its_tasks_changes_nothing_else(script, behaviour):
    script = [("arrive", "x"), *script, ("stop", "")]
    assert seen_by_others(script, behaviour) == seen_by_others(script, ["wait"] * 52)


def fields_of(message):
    for field in message.fields:
        inner = field.message_type
        if inner and inner.fields and not inner.GetOptions().map_entry:
            yield from fields_of(inner)
        else:
            yield field.full_name.removeprefix("trisafed.v1.")


def test_the_docs_list_each_field_that_leaves_a_device():
    (service,) = pb.DESCRIPTOR.services_by_name.values()
    sent = {name for method in service.methods for name in fields_of(method.input_type)}
    page = (ROOT / "docs/privacy.md").read_text()
    table = page.partition("## What leaves a device")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    assert {name for cell in cells for name in re.findall(r"`(\w+\.[\w.]+)`", cell)} == sent

import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.harness import wait_for
from tests.simulator import parts
from tests.simulator.parts import ALONE
from trisafed.client import Client
from trisafed.common.data.examples import select
from trisafed.common.errors import TrisaFedError
from trisafed.server.rules.facts import RoundClosed, Task
from trisafed.simulator import Machines, Problem, Scenario, load_scenario, simulate
from trisafed.simulator.fleet import Fleet


def test_time_and_bytes_are_what_the_scenario_says():
    scenario = Scenario(
        data="tests.simulator.parts:plain_blobs",
        model="tests.simulator.parts:net",
        devices=2,
        rounds=3,
        partition={"examples": 100},
        speed={"examples_per_second": 100, "spread": 4},
        links={"up_mbit": 0.008, "down_mbit": 0.016, "latency": 0.25},
    )
    result = simulate(scenario, scenario.settings_for("fedavg"), machines=ALONE)
    up, down = result.final.bytes_up / 6, result.final.bytes_down / 6
    assert 4 * 420 < min(up, down) <= max(up, down) < 4 * 420 + 100  # 420 weights, and a header
    # The slower device takes 4 s for each of 3 epochs, at 1,000 bytes a second up and 2,000 down.
    assert result.final.seconds == pytest.approx(3 * (12 + 1 + up / 1000 + down / 2000), abs=0.02)
    assert result.updates == [3, 3]


def test_the_seed_alone_fixes_the_result_on_any_number_of_workers(small):
    scenario = load_scenario(small)
    settings = scenario.settings_for(overrides={"wire.upload": "topk", "layers.local": "3.bias"})
    torch.manual_seed(7)
    before = torch.get_rng_state()
    first = simulate(scenario, settings, machines=ALONE)
    assert torch.equal(before, torch.get_rng_state())
    assert first.discarded and first.final.metrics["accuracy"] > 0.75
    assert simulate(scenario, settings, machines=Machines(workers=2)) == first
    assert simulate(scenario, settings, seed=1, machines=ALONE).curve != first.curve


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Linear(32, 32), nn.Linear(32, 4))


def one_step(model, data, task):
    inputs, targets = data[:]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.zero_grad()
    nn.functional.cross_entropy(task.with_prior(model(inputs)), targets).backward()
    optimizer.step()


def test_real_processes_give_the_same_model_for_the_same_order_of_events(lab):
    scenario = Scenario(
        devices=3,
        rounds=12,
        partition={"kind": "classes", "classes": [2, 3], "examples": [40, 90]},
        speed={"examples_per_second": 100, "spread": 3},
    )
    # A real client draws its own rounding of uploads. The rest is the default preset.
    values = {"wire.upload": "lossless", "schedule.buffer": 2, "schedule.min_clients": 3}
    data, facts, saved = parts.blobs(), [], lab.folder / "simulated.safetensors"
    simulate(
        scenario,
        scenario.settings_for(overrides=values),
        problem=Problem(normed(), data, data, one_step),
        machines=ALONE,
        save=saved,
        on_fact=facts.append,
    )
    shares = [share for fact in facts if isinstance(fact, RoundClosed) for share in fact.shares]
    assert any(share.staleness for share in shares)
    events = [(fact.at, 1, "pull", fact.client) for fact in facts if isinstance(fact, Task)]
    events += [(share.arrived, 0, "push", share.client) for share in shares]

    server = lab.server(normed, "--rounds", 12, settings=values)
    fleet, steps = Fleet(scenario, data.targets.numpy(), seed=0), lab.folder / "steps"
    order = [event[2:] for event in sorted(events)]
    steps.write_text("")

    def device(name, own, access):
        def my_turn(kind):
            wait_for(lambda: order[len(steps.read_text()) :][:1] in ([(kind, name)], []))

        def done():
            with steps.open("a") as file:
                file.write(".")

        model = normed()
        for task in Client(model=model, labels=lambda: own.targets, **access):
            my_turn("pull")
            done()
            one_step(model, own, task)
            my_turn("push")
            task.submit(len(own))
            done()
        return model.state_dict()

    clients = []
    for number, name in enumerate(fleet.names):
        arguments = name, select(data, torch.from_numpy(fleet.holding(number))), server.access(name)
        clients.append(lab.spawn(lambda arguments=arguments: device(*arguments), name))
    torch.testing.assert_close(clients[0].result(), load_file(saved), rtol=0, atol=0)


def test_a_target_stops_the_run(small):
    scenario = load_scenario(small).changed(seconds=100)
    result = simulate(
        scenario, scenario.settings_for(overrides={"stop.target": 0.9}), machines=ALONE
    )
    assert "accuracy reached 0.9" in result.ended
    assert result.final.seconds < 20  # of its 100


def test_a_run_that_a_score_ends_names_the_round_of_its_model(small):
    scenario, data, scores = load_scenario(small), parts.blobs(), iter([5, 3, 4, 4, 4, 3])
    settings = scenario.settings_for(overrides={"stop.plateau": 2, "evaluation.every": 1})
    problem = Problem(parts.net(), data, data, evaluate=lambda *_: (1, {"loss": next(scores)}))
    found = simulate(scenario, settings, problem=problem, machines=ALONE).summary(None)
    assert (found["model_round"], found["rounds"]) == (2, 5)
    assert found["ended"] == "loss has not improved in the 2 scores since round 2"


@pytest.mark.parametrize(("loop", "cause"), [("diverging", "NaN"), ("skipping", "skips")])
def test_a_run_in_which_every_task_fails_ends_and_says_why(small, loop, cause):
    scenario = load_scenario(small).changed(loop=f"tests.simulator.parts:{loop}_loop")
    result = simulate(scenario, scenario.settings_for(overrides={"stop.rounds": 5}), machines=ALONE)
    assert cause in result.ended
    assert result.final.round == 0


def test_a_fleet_that_cannot_meet_the_schedule_is_refused(small):
    scenario = load_scenario(small)
    with pytest.raises(TrisaFedError, match="needs 13 of the scenario's 12 devices"):
        simulate(scenario, scenario.settings_for(overrides={"schedule.quorum": 13}))


def test_a_robust_rule_outlasts_devices_that_scale_their_updates(small):
    scenario = load_scenario(small).changed(attack={"kind": "scale", "factor": 1000})

    def loss(name):
        values = {"aggregation.name": name, "weighting.guard": False, "evaluation.deliver": "last"}
        result = simulate(scenario, scenario.settings_for(overrides=values), machines=ALONE)
        return result.final.metrics.get("loss", float("inf"))

    assert loss("median") < 1 < 10 < loss("mean")


def test_the_command_prints_one_object_and_saves_the_model(lab):
    out = lab.folder / "model.safetensors"
    command = lab.run("simulate", "--seconds", 6, "--workers", 1, "--json", "--save", out)
    command.result()
    found = json.loads(command.out)
    assert found["seconds"] == 6 and found["accuracy"] > 0.3
    assert (
        found["model_round"] == found["rounds"] > 5 and 0 < found["bytes_up"] < found["bytes_down"]
    )
    assert load_file(out)["head.bias"].shape == (10,)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--scenario", "phone"), "did you mean 'phones'"),
        (("--preset", "fedavgg"), "did you mean 'fedavg'"),
        (("--model", "tests.simulator.parts:net", "--workers", 2), "cannot take inputs"),
        (("--save", "/proc/model.safetensors"), "cannot write /proc/model.safetensors"),
        (("--device", "gpu", "--workers", 1), "cannot use the device 'gpu'"),
    ],
)
def test_a_mistake_gives_one_message(lab, flags, message):
    assert message in lab.run("simulate", *flags).error()

import csv
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.harness import ROOT, wait_for
from tests.simulator import parts
from trisafed.client import Client
from trisafed.common.data.examples import select
from trisafed.common.errors import TrisaFedError
from trisafed.server.rules.facts import RoundClosed, Task
from trisafed.simulator import Machines, Problem, Scenario, load_scenario, simulate
from trisafed.simulator.fleet import Fleet

ALONE = Machines(workers=1)
SMALL = """
data = "tests.simulator.parts:blobs"
model = "tests.simulator.parts:net"
devices = 12
seconds = 6
target = 0.9
score_every = 0.5
partition = { kind = "dirichlet", examples = [20, 80] }
growth = { start = 0.5, gains = [[0.05, 0.2]], every = 1 }
speed = { examples_per_second = 300, spread = 10, jitter = 2 }
dropouts = { online = 3, offline = 1 }
settings = { schedule.concurrency = 6, train.lr = 0.5 }
"""


@pytest.fixture
def small(tmp_path):
    (path := tmp_path / "small.toml").write_text(SMALL)
    return path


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
    assert result.final.seconds < 10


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
        values = {"aggregation.name": name, "weighting.guard": False}
        result = simulate(scenario, scenario.settings_for(overrides=values), machines=ALONE)
        return result.final.metrics.get("loss", float("inf"))

    assert loss("median") < 1 < 10 < loss("mean")


def test_the_command_prints_one_object_and_saves_the_model(lab):
    out = lab.folder / "model.safetensors"
    command = lab.run("simulate", "--seconds", 6, "--workers", 1, "--json", "--save", out)
    command.result()
    found = json.loads(command.out)
    assert found["seconds"] == 6 and found["accuracy"] > 0.3
    assert found["rounds"] > 5 and 0 < found["bytes_up"] < found["bytes_down"]
    assert load_file(out)["head.bias"].shape == (10,)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--scenario", "phone"), "did you mean 'phones'"),
        (("--preset", "fedavgg"), "did you mean 'fedavg'"),
        (("--model", "tests.simulator.parts:net", "--workers", 2), "cannot take inputs"),
        (("--device", "gpu", "--workers", 1), "cannot use the device 'gpu'"),
    ],
)
def test_a_mistake_gives_one_message(lab, flags, message):
    assert message in lab.run("simulate", *flags).error()


def test_an_interrupted_comparison_resumes_and_writes_everything(lab, small):
    small.write_text(SMALL + '[contenders."=mine"]\ntrain.lr = 0.1\n')
    out = lab.folder / "out"
    arguments = ["compare", "=mine", "fedavg", "--scenario", small, "--out", out, "--workers", 1]
    first = lab.run(*arguments, "--seeds", 100)
    wait_for(lambda: len(list(out.glob("runs/*.json"))) >= 2)
    first.signal(signal.SIGINT)
    first.wait()
    assert "Traceback" not in first.log
    kept = {path: path.stat().st_ino for path in out.glob("runs/*.json")}
    second = lab.run(*arguments, "--seeds", 2)
    second.result()
    assert {path: path.stat().st_ino for path in kept} == kept
    assert len(list(out.glob("runs/*.json"))) == len(kept) + 2
    assert second.out == (out / "table.md").read_text()
    rows = list(csv.DictReader((out / "summary.csv").read_text().splitlines()))
    assert [(row["name"], row["seed"]) for row in rows] == [
        (name, seed) for name in ("'=mine", "fedavg") for seed in "01"
    ]
    scenario = load_scenario(small)
    alone = simulate(scenario, scenario.settings_for("fedavg"), seed=1, machines=ALONE)
    assert float(rows[3]["loss"]) == alone.final.metrics["loss"]
    for name in ("time", "bytes"):
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_a_comparison_runs_again_once_the_model_has_changed(lab, small):
    flags = ["--scenario", small, "--model", "own:build", "--seeds", 1, "--workers", 1]
    for width in (4, 16):
        source = f"import torch\ndef build():\n    return torch.nn.Linear(8, {width})\n"
        (lab.folder / "own.py").write_text(source)
        lab.run("compare", "fedavg", *flags).result()
    assert len(list(lab.folder.glob("trisafed-comparison/runs/*.json"))) == 2


@pytest.fixture
def cluster(tmp_path_factory):
    """Two nodes with a core each, on loopback. Ray would replace 127.0.0.1 by a public address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    folder = tmp_path_factory.mktemp("r")
    ray = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1"]
    ray += [
        "--object-store-memory=80000000",
        "--disable-usage-stats",
    ]
    environment = os.environ | {
        "RAY_AUTH_TOKEN": secrets.token_hex(),
    }
    # Apart from the user's own Ray, and short enough for the names of sockets.
    environment["RAY_TMPDIR"] = scratch = tempfile.mkdtemp()
    nodes = []
    try:
        for flags in (
            [
                "--head",
                "--node-ip-address=127.0.0.2",
                f"--port={port}",
                "--include-dashboard=false",
            ],
            [f"--address=127.0.0.2:{port}", "--node-ip-address=127.0.0.3"],
        ):
            log = folder / f"{len(nodes)}.log"
            with log.open("w") as file:
                nodes.append(
                    psutil.Popen(
                        [*ray, *flags],
                        cwd=ROOT,
                        env=environment | {"PYTHONUNBUFFERED": "1"},
                        stdout=file,
                        stderr=subprocess.STDOUT,
                        start_new_session=True,
                    )
                )
            wait_for(lambda log=log: "runtime started" in log.read_text() or nodes[-1].poll())
            assert nodes[-1].poll() is None, log.read_text()
        yield f"127.0.0.2:{port}", environment
    finally:
        for process in [
            p
            for node in nodes
            if node.poll() is None
            for p in (*node.children(recursive=True), node)
        ]:
            with suppress(psutil.Error):
                process.kill()
        shutil.rmtree(scratch, ignore_errors=True)


def test_a_ray_cluster_of_two_nodes_gives_the_same_result(tmp_path, small, cluster):
    address, environment = cluster
    (tmp_path / "own.py").write_text(
        "import os, pathlib\n"
        "from trisafed.client.trainer import train\n"
        "def loop(model, data, task):\n"
        f"    pathlib.Path({str(tmp_path)!r}, f'parent-{{os.getppid()}}').touch()\n"
        "    return train(model, data, task)\n"
    )
    small.write_text(f'loop = "own:loop"\n{SMALL}')
    command = [sys.executable, "-m", "trisafed.cli", "simulate", "--scenario", small, "--json"]
    done = subprocess.run(
        [*command, "--ray", address],
        cwd=tmp_path,
        env=environment | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("parent-*"))) == 2  # each node's raylet had a worker that trained
    small.write_text(SMALL)
    local = simulate(load_scenario(small), machines=ALONE)
    assert json.loads(done.stdout)["curve"] == [point.row() for point in local.curve]

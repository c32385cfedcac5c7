"""The simulator with the models, data and loops that users bring."""

import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from tests.harness import PATIENCE, ROOT, wait_for
from tests.models import layered, shift
from tests.simulator import parts
from tests.simulator.parts import ALONE
from trisafed.common.errors import TrisaFedError
from trisafed.simulator import Machines, Problem, Scenario, simulate

HERE = "tests.simulator.test_own_code"
TINY = Scenario(
    data="tests.simulator.parts:blobs",
    model="tests.simulator.parts:net",
    devices=2,
    rounds=2,
    partition={"examples": 20},
)


def run(scenario=TINY, machines=ALONE, **changes):
    problem = Problem(parts.net(), parts.blobs(), parts.blobs())
    return simulate(scenario, problem=replace(problem, **changes), machines=machines)


def command(folder, loop):
    (folder / "own.toml").write_text(
        f'data = "{TINY.data}"\nmodel = "{TINY.model}"\nloop = "{HERE}:{loop.__name__}"\n'
        "devices = 2\nrounds = 1\npartition.examples = 20\n"
    )
    flags = ["--scenario", "own.toml", "--workers", "2", "--json"]
    return psutil.Popen(
        [sys.executable, "-m", "trisafed.cli", "simulate", *flags],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def drawn_data():
    return TensorDataset(torch.randn(100, 8) + random.random(), torch.tensor(np.arange(100) % 4))


def drawn_net():
    model = nn.Linear(8, 4)
    model.bias.data += np.random.rand()
    return model


def test_the_seed_covers_what_factories_draw_and_spares_the_callers_generators():
    scenario, results = TINY.changed(data=f"{HERE}:drawn_data", model=f"{HERE}:drawn_net"), []
    for seed in (1, 2):
        for generator in (random.seed, np.random.seed, torch.manual_seed):
            generator(seed)
        results.append(simulate(scenario, machines=ALONE))
        assert random.random() == random.Random(seed).random()
        assert np.random.rand() == np.random.RandomState(seed).rand()
    assert results[0] == results[1]


def test_an_npz_of_rows_gets_the_table_model_and_is_read_anew(tmp_path):
    rows = np.random.default_rng(0).normal(size=(60, 3))
    scenario = Scenario(data=str(tmp_path / "rows.npz"), devices=2, rounds=1)
    for targets, metric in ((rows[:, 0], "mae"), (np.where(rows[:, 0] > 0, "a", "b"), "accuracy")):
        np.savez(scenario.data, x=rows, y=targets)
        assert metric in simulate(scenario, machines=ALONE).final.metrics


class Ragged(Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return torch.ones(8), torch.ones(1 + index % 3)


def test_targets_of_several_lengths_count_as_no_labels():
    assert run(train=Ragged(), loop=lambda *_: None).updates == [2, 2]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_with_computed_weights_trains():
    assert run(module=nn.utils.weight_norm(nn.Linear(8, 4))).updates == [2, 2]


def test_no_device_finds_the_gradients_of_another():
    found = []

    def loop(model, data, task):
        found.append(model[0].weight.grad)
        model(data[:][0]).sum().backward()

    run(loop=loop)
    assert found == [None] * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loop": lambda *_: {}["x"]}, r"loop failed at .*test_own_code.py:\d+: KeyError: 'x'"),
        ({"evaluate": lambda *_: {"a": 1, "b": 2}}, "must return an example count and"),
        ({"schema": threading.Lock(), "machines": Machines(2)}, "cannot be sent.*--workers 1"),
    ],
)
def test_a_fault_in_the_users_code_gives_a_message(changes, message):
    with pytest.raises(TrisaFedError, match=message):
        run(**changes)


def test_the_scenarios_end_ranks_above_a_presets():
    scenario = TINY.changed(contenders={"mine": {"preset": "basic"}})
    assert simulate(scenario, scenario.settings_for("Mine"), machines=ALONE).final.round == 2


def test_devices_that_only_go_on_and_off_do_not_run_the_clock_for_ever():
    scenario = TINY.changed(
        growth={"start": 0, "every": "round"}, dropouts={"online": 0.01, "offline": 0.01}
    )
    with pytest.raises(TrisaFedError, match="for ever, for a client with data"):
        run(scenario)


def test_a_private_run_waits_for_devices_that_have_no_data_yet():
    settings = {"privacy": {"epsilon": 8, "clients": 2}, "schedule.round_seconds": 1}
    scenario = TINY.changed(growth={"start": 0, "every": 1.5}, settings=settings, rounds=3)
    sizes = []
    run(scenario, loop=lambda model, data, task: sizes.append(len(data)))
    assert sizes == [1, 1]


def test_early_failures_do_not_end_a_run_in_which_many_train_at_once():
    scenario = TINY.changed(
        devices=400,
        rounds=1,
        speed={"examples_per_second": 20},
        dropouts={"online": 1, "offline": 0.01},
        settings={"schedule.concurrency": "none"},
    )
    result = run(scenario, loop=lambda *_: None)
    assert result.discarded > 200
    assert result.ended == "round 1 was the last"


def loading_loop(model, data, task):
    print("chatter")
    return {"batches": len(list(DataLoader(data, batch_size=10, num_workers=1)))}


def test_a_loop_may_print_and_use_loader_processes_in_a_worker(tmp_path):
    out, log = command(tmp_path, loading_loop).communicate(timeout=PATIENCE)
    assert "error" not in log.lower()
    assert json.loads(out)["updates"] == 2


def wait_for_another_worker(folder):
    (folder / str(os.getpid())).touch()
    wait_for(lambda: len(list(folder.iterdir())) == 2)


class SlowToLoad:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return wait_for_another_worker, (self.folder,)


def test_workers_load_big_data_side_by_side(tmp_path):
    data = parts.plain_blobs()
    data.first, data.then = SlowToLoad(tmp_path), bytes(5_000_000)  # far more than a pipe holds
    assert run(machines=Machines(2), train=data).updates == [2, 2]


def endless_loop(model, data, task):
    Path("training").touch()
    time.sleep(2 * PATIENCE)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_workers_quietly_even_as_they_start(tmp_path, number):
    main = command(tmp_path, endless_loop)

    def loading_workers():
        with suppress(psutil.Error, OSError):
            workers = [p for p in main.children() if "LokyProcess" in "".join(p.cmdline())]
            return [p for p in workers if "libtorch" in Path(f"/proc/{p.pid}/maps").read_text()]

    try:
        workers = wait_for(loading_workers)
        if number == signal.SIGINT:
            os.killpg(main.pid, number)  # as a terminal does
        else:
            wait_for((tmp_path / "training").exists)
            main.terminate()
        out, log = main.communicate(timeout=PATIENCE)
        assert not any(worker.is_running() for worker in workers)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(main.pid, signal.SIGKILL)
    assert (main.returncode, out) == (128 + number, "")
    assert "Traceback" not in log and "Warning" not in log


def passes_of(count):
    def loop(model, data, task):
        assert task.epochs == 3
        for inputs, _ in (batch for _ in range(count) for batch in DataLoader(data, 10)):
            model(inputs)
        shift(model, 0.01)

    return loop


def test_time_follows_the_passes_that_a_loop_really_makes():
    scenario = TINY.changed(rounds=1, speed={"examples_per_second": 1})
    settings = scenario.settings_for("fedavg")
    for count in (1, 5):
        problem = Problem(parts.net(), parts.blobs(), parts.blobs(), passes_of(count))
        result = simulate(scenario, settings, problem=problem, machines=ALONE)
        assert result.final.seconds == pytest.approx(20 * count, abs=0.5)


def test_a_loop_that_trains_nothing_is_no_result():
    with pytest.raises(TrisaFedError, match="first tasks changed a weight"):
        run(TINY.changed(rounds=5), loop=lambda *_: None)


def test_the_model_is_scored_with_the_devices_own_local_layers(tmp_path):
    def evaluate(model, data):
        return len(data), {"loss": model.late[0]}

    scenario = TINY.changed(settings={"layers.local": "late"})
    problem = Problem(layered(), parts.blobs(), parts.blobs(), lambda m, *_: shift(m, 1), evaluate)
    settings, path = scenario.settings_for("fedavg"), tmp_path / "model.safetensors"
    result = simulate(scenario, settings, problem=problem, machines=ALONE, save=path)
    assert result.final.metrics == {"loss": 2}
    assert list(load_file(path)) == ["early"]


def test_a_target_is_not_applied_to_a_guess():
    result = run(evaluate=lambda model, data: (1, {"loss": 0.5, "dice": 0.1}))
    with pytest.raises(TrisaFedError, match="the one that the target is for, of 'loss', 'dice'"):
        result.reached(0.9)

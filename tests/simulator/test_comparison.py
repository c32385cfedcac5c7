import csv
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

import trisafed.simulator
from tests.harness import wait_for
from tests.simulator.parts import ALONE, SMALL
from trisafed.simulator import Scenario, load_scenario, simulate
from trisafed.simulator.trials import Trial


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
    assert "2 of the 4 runs are already in" in second.log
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
        source = f"import functools, torch\nbuild = functools.partial(torch.nn.Linear, 8, {width})"
        (lab.folder / "own.py").write_text(source)
        lab.run("compare", "fedavg", *flags).result()
    assert len(list(lab.folder.glob("trisafed-comparison/runs/*.json"))) == 2


def test_a_run_is_named_by_its_device_and_only_code_is_taken_for_code():
    scenario = Scenario(label="glucose:mean", rounds=1, settings={"server.model": "absent:build"})
    trial = Trial(scenario, scenario.settings_for(), 0)
    assert trial.file_name("cpu") == trial.file_name("cpu") != trial.file_name("cuda")


def test_a_run_is_named_by_trisafeds_own_source(tmp_path):
    copy = tmp_path / "trisafed" / "simulator"
    shutil.copytree(Path(trisafed.simulator.__file__).parent, copy)
    script = """
import trisafed.simulator.fingerprints as module
from trisafed.simulator import Scenario
def name():
    module._own_source.cache_clear()  # as in a new process
    return module.fingerprint(Scenario(), Scenario().settings_for(), 0, "cpu")
first, second = name(), name()
with open("trisafed/simulator/engine.py", "a") as file:
    file.write("CHANGED = True")
print(first == second, first == name())
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "True False\n", done.stderr


def test_a_regression_is_not_held_to_a_shipped_accuracy(lab):
    rows = np.random.default_rng(0).normal(size=(60, 3))
    np.savez(lab.folder / "rows.npz", x=rows, y=rows[:, 0] / 10)
    flags = ["--data", "rows.npz", "--seconds", 0.1, "--workers", 1]
    for target, seconds in (([], None), (["--target", 100], 0.1)):
        (command := lab.run("simulate", *flags, *target, "--json")).result()
        assert json.loads(command.out)["seconds_to_target"] == seconds
    (command := lab.run("compare", "fedavg", *flags, "--seeds", 1)).result()
    assert [cell.strip() for cell in command.out.splitlines()[0].split("|")[2:-1]] == [
        "final loss",
        "swing",
        "rounds",
        "kB up",
        "kB down",
    ]
    assert "the model is untrained" in command.log


def test_a_folder_that_cannot_be_made_is_named(lab, small):
    assert "cannot make the folder" in lab.run("compare", "--out", small).error()

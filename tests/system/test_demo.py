import json
import signal
import subprocess
import sys

import psutil
import pytest
from safetensors.torch import load_file

from tests.harness import wait_for
from tests.watching import get
from trisafed.common.data.sources import open_source
from trisafed.common.models import DemoCnn
from trisafed.common.presets import PRESETS
from trisafed.common.supervised import score


def test_the_demo_learns_and_exports_the_model_that_it_reports(lab):
    demo = lab.run("demo", "--clients", 4, "--rounds", 12, "--json")
    assert "<title>TrisaFed" in get(demo.wait_for_log(r"Dashboard: (\S+)")[1])
    demo.result()
    summary, model = json.loads(demo.out), DemoCnn()
    model.load_state_dict(load_file(summary["model"]), strict=True)
    _, metrics = score(model, open_source("sample", split="test").load(None))
    assert summary["rounds"] == 12
    assert summary["accuracy"] == pytest.approx(metrics["accuracy"])
    assert summary["accuracy"] > 0.3
    assert 0 < summary["bytes_up"] < summary["bytes_down"]
    assert "staleness" in demo.log and summary["model"] in demo.log


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_runs(lab, preset):
    flags = ("--preset", preset, "--set", "train.epochs=1", "--set", "train.batch_size=256")
    demo = lab.run("demo", "--clients", 2, "--rounds", 1, "--json", *flags)
    demo.result()
    assert json.loads(demo.out)["rounds"] == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_demo(tmp_path, number):
    command = [sys.executable, "-m", "trisafed.cli", "demo", "--clients", "2"]
    with psutil.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as demo:
        wait_for(lambda: len(demo.children()) == 3)
        children = demo.children()
        demo.send_signal(number)
        _, errors = demo.communicate(timeout=30)
    assert b"Traceback" not in errors

    def is_gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(is_gone, children)), timeout=10)

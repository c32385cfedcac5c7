"""The benchmarks' machinery, on TrisaFed alone. No timing is judged."""

import json
import subprocess
import sys

import pytest

from tests.harness import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they read /proc")


def run(module, arguments, folder):
    results = folder / "results.json"
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments.split(), "--json", results]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert results.exists(), done.stderr
    return done, json.loads(results.read_text())


def test_exchange_checks_the_model_and_outlives_a_failure(tmp_path):
    # NVFlare cannot be given links, and is refused before anything is installed.
    done, _ = run("exchange", "nvflare --model small --link 100", tmp_path)
    assert done.returncode == 1
    assert "| nvflare | failed: RuntimeError: it starts its own clients" in done.stdout

    arguments = "trisafed --model small --clients 2 --rounds 4 --resume"
    done, results = run("exchange", arguments, tmp_path)
    failed, ours = results["comparisons"]["own"]
    assert "failure" in failed
    assert "failure" not in ours, done.stderr
    assert ours["error"] < 1e-4
    assert len(ours["rounds_seconds"]) == 2
    assert ours["megabytes"] > 1.2  # 0.42 MB, four times; on a shared loopback, more
    assert ours["server_mib"] > ours["server_imports_mib"] > 50


def test_each_of_a_crowd_has_its_own_connection(tmp_path):
    done, (result,) = run("crowd", "--clients 7 --presets fedavg --seconds 0.2", tmp_path)
    assert done.returncode == 0
    assert result["connections"] == 7

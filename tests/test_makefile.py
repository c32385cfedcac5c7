"""What `make demo` would install, on machines that are made of a few programs."""

import shutil
import subprocess
import sys

import pytest

from tests.harness import ROOT

PYTHON = f'exec {sys.executable} -c "import sys; sys.version_info = (3, %d); $2"'


def make(folder, programs, *flags):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, folder)
    for name, script in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    command = [shutil.which("make"), *flags, "demo"]
    return subprocess.run(command, cwd=folder, env={"PATH": folder}, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("programs", "is_cpu_build"),
    [
        ({"uname": "echo Linux"}, True),
        ({"uname": "echo Linux", "nvidia-smi": "exit 9"}, True),
        ({"uname": "echo Linux", "nvidia-smi": "echo GPU 0"}, False),
        ({"uname": "echo Darwin"}, False),
    ],
)
def test_cuda_is_fetched_only_for_a_gpu_and_never_in_silence(tmp_path, programs, is_cpu_build):
    plan = make(tmp_path, programs, "--dry-run").stdout
    assert ("/whl/cpu torch" in plan) == is_cpu_build
    assert "--editable ." in plan and "--quiet" not in plan
    subprocess.run(["sh", "-n"], input=plan, text=True, check=True)


def test_a_python_that_the_pins_suit_is_found_or_asked_for(tmp_path):
    programs = {"uname": "echo Linux", "python3": PYTHON % 15}
    refused = make(tmp_path, programs)
    assert refused.returncode and "one of these Pythons: 3.14 3.13 3.12 3.11" in refused.stderr
    plan = make(tmp_path, programs | {"python3.12": PYTHON % 12}, "--dry-run").stdout
    assert "python3.12 -m venv .venv" in plan

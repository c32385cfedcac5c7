"""The short form of `make platforms`: other systems' types, spawned processes and code pages."""

import json
import multiprocessing
import os
import subprocess
import sys

import numpy as np
from PIL import Image

from tests.harness import ROOT
from trisafed.cli.demo import processes
from trisafed.cli.main import main
from trisafed.common.model_file import load_model_file


def under_a_code_page(*arguments):
    def job():
        sys.stdout.reconfigure(encoding="cp1252")
        sys.argv = ["trisafed", *map(str, arguments)]
        main()

    return job


def scans(folder, factor):
    """Of 8 bits in 16, so that their top bytes are all zero."""
    noise = np.random.default_rng(factor).integers(0, 30, (12, 8, 8))
    for number, pixels in enumerate(noise):
        name, bright = [("łagodny", np.s_[:4]), ("złośliwy", np.s_[4:])][number % 2]
        pixels[bright] += 100
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * factor).astype(np.uint16)).save(folder / name / f"{number}.png")
    return folder


def test_sites_learn_from_deep_scans_and_predictions_are_utf_8(lab):
    server = lab.server("image", "--rounds", 8, "--min-clients", 2, settings={"train.epochs": 3})
    for name, factor in (("north", 1), ("south", 2)):
        flags = ("--insecure", "--server", server.address, "--name", name, "--hold-out", 0)
        lab.run("client", "--model", "image", "--data", scans(lab.folder / name, factor), *flags)
    assert server.wait() == 0
    model = lab.folder / "model.safetensors"
    lab.run("export", server.state, model).result()
    assert json.loads(load_model_file(model)[1]["schema"])["white"] == 512
    predict = lab.spawn(under_a_code_page("predict", model, lab.folder / "north"))
    predict.result()
    answers = [line.split(",")[1] for line in predict.out.splitlines()[1:]]
    assert answers == ["złośliwy"] * 6 + ["łagodny"] * 6


def test_each_spawned_process_of_the_demo_has_a_model_of_its_own(lab):
    def job():
        multiprocessing.set_start_method("spawn", force=True)
        start, models = processes.Processes.start, []

        def watched(self, name, job):
            models.extend(part for part in job.args if hasattr(part, "parameters"))
            return start(self, name, job)

        processes.Processes.start = watched
        flags = ("--clients", 2, "--rounds", 2, "--set", "train.batch_size=256")
        try:
            under_a_code_page("demo", *flags)()
        except SystemExit as end:
            assert not end.code
        weights = [model.head.weight for model in models]
        assert all(weight.is_shared() for weight in weights)  # as only a spawn leaves them
        return len({weight.data_ptr() for weight in weights})

    demo = lab.spawn(job)
    assert demo.result() == 3
    assert "after 2 rounds" in demo.out


def test_windows_and_macos_have_all_that_is_used_of_the_standard_library():
    """Without the libraries, mypy takes seconds. What it then reports on Linux too is void."""
    folders = ["common", "server", "client", "simulator", "cli"]
    command = [sys.executable, "-m", "mypy", "--config-file=", f"--cache-dir={os.devnull}"]
    command += ["--no-site-packages", "--ignore-missing-imports", "--explicit-package-bases"]
    environment = os.environ | {"MYPYPATH": os.pathsep.join(folders)}

    def errors(platform):
        words = [*command, "--platform", platform, *folders]
        done = subprocess.run(words, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode < 2 and "source files" in done.stdout, done.stdout + done.stderr
        return {line for line in done.stdout.splitlines() if ": error: " in line}

    assert (errors("win32") | errors("darwin")) - errors("linux") == set()

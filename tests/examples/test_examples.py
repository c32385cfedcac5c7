"""Each example, by the commands in its docstring."""

import ast
import difflib
import runpy
import shlex
import shutil
import sys
from contextlib import closing

import pytest
import torch
from examples import plain, resnet
from safetensors.torch import load_file

from tests.harness import ROOT
from trisafed.common.supervised import score
from trisafed.server.observing.status import read_status
from trisafed.server.storage.database import Database

EXAMPLES = ROOT / "examples"


def script(arguments):
    def job():
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")

    return job


@pytest.fixture
def follow(lab, monkeypatch):
    """Gives the finished processes, the run's status and its rounds."""
    monkeypatch.setenv("TRISAFED_SERVER__LISTEN", "127.0.0.1:0")
    for path in [*EXAMPLES.glob("*.py"), *EXAMPLES.glob("*.toml")]:
        shutil.copy(path, lab.folder)

    def follow(name):
        for line in ast.get_docstring(ast.parse((EXAMPLES / name).read_text()), False).splitlines():
            if line.startswith("    "):
                program, *words = shlex.split(line.removesuffix("&"))
                process = {
                    "trisafed": lambda w: lab.run(*w),
                    "python": lambda w: lab.spawn(script(w)),
                }[program](words)
                if words[0] == "server":
                    process.wait_for_log("listening on")
                if not line.endswith("&"):
                    process.result(timeout=200)
        for process in lab.processes:
            process.result()
        with closing(Database(lab.folder / "trisafed-state")) as database:
            return lab.processes, read_status(lab.folder / "trisafed-state"), database.rounds()

    return follow


def test_the_twin_adds_an_import_and_three_lines():
    before, after = (
        [line.strip() for line in (EXAMPLES / name).read_text().splitlines()]
        for name in ("plain.py", "federated.py")
    )
    assert [line for line in difflib.ndiff(before, after) if not line.startswith(" ")] == [
        "+ from trisafed.client import Client",
        '+ client = Client(f"site-{site}.invite", model, labels=lambda: dataset.tensors[1])',
        "+ for task in client:",
        "+ task.submit(examples=len(dataset))",
    ]


def exported_accuracy(model, path):
    model.load_state_dict(load_file(path), strict=True)
    return score(model, plain.load("test"))[1]["accuracy"]


def test_the_twin_learns_more_than_the_plain_script(lab, follow):
    processes, status, _ = follow("federated.py")
    alone, *sites = (float(p.out.split()[1]) for p in processes if p.out.startswith("accuracy"))
    accuracy = exported_accuracy(plain.build(), lab.folder / "model.safetensors")
    assert [*sites, status["metrics"]["accuracy"]] == pytest.approx([accuracy] * 3)
    assert 0.5 < alone < accuracy


def test_resnet(lab, follow):
    _, status, _ = follow("resnet.py")
    accuracy = exported_accuracy(resnet.build(), lab.folder / "resnet.safetensors")
    assert accuracy == pytest.approx(status["metrics"]["accuracy"])
    assert accuracy > 0.4


def test_table(follow):
    processes, status, _ = follow("table.py")
    assert status["metrics"]["accuracy"] > 0.85
    predictions = [line.split(",")[:2] for line in processes[-1].out.splitlines()]
    assert predictions == [["row", "renews"], ["1", "yes"], ["2", "no"]]


def test_own_parts(follow):
    _, status, rounds = follow("own_parts.py")
    assert status["metrics"]["accuracy"] > 0.8
    assert {share["client"] for r in rounds for share in r["shares"]} == {"north", "south"}
    for closed in rounds:
        weights = [s["examples"] ** 0.5 / (1 + s["staleness"]) for s in closed["shares"]]
        expected = [weight / sum(weights) for weight in weights]
        assert [share["weight"] for share in closed["shares"]] == pytest.approx(expected)


def test_lora_moves_only_the_adapters(lab, follow):
    from examples import lora  # slow to import

    _, status, rounds = follow("lora.py")
    adapters = 6 * 8 * (768 + 2304)  # values, beside 82 million frozen ones
    shares = [share for closed in rounds for share in closed["shares"]]
    assert max(share["bytes"] for share in shares) < adapters // 128 * 68
    # At most, for each of the two sites: an anchor, a byte a value in each round, and one exact
    # model to score.
    assert status["bytes_down"] < 2 * (11 / 8 + 3 + 4) * adapters * 1.05

    model = lora.build()
    held_out = torch.cat([lora.passages(site, 12)[8:] for site in ("debugger", "formatstrings")])
    before = lora.evaluate(model, held_out)[1]["loss"]
    model.load_state_dict(load_file(lab.folder / "lora.safetensors"), strict=True)
    after = lora.evaluate(model, held_out)[1]["loss"]
    assert after == pytest.approx(status["metrics"]["loss"], rel=1e-5)
    assert after < before - 0.02

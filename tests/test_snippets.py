"""The commands and code in the README and the docs, as they are written there."""

import os
import re
import shlex
import tomllib

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from typer.main import get_command

from tests.harness import ROOT, wait_for
from tests.simulator.parts import blobs, net
from trisafed.cli.main import app
from trisafed.common.configuration import load_settings, parse_assignments
from trisafed.common.supervised import score
from trisafed.simulator import load_scenario

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def commands(page):
    """The arguments of each `trisafed` command."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    words = (shlex.split(line, comments=True) for line in lines)
    return [line[line.index("trisafed") + 1 :] for line in words if "trisafed" in line[:2]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_flag_setting_and_toml_file_is_one_that_exists(page, tmp_path):
    for name, *arguments in commands(page):
        given = get_command(app).commands[name].make_context(name, arguments).params
        load_settings(given.get("preset"), None, parse_assignments(given.get("assignments") or ()))
    for text in blocks(page, "toml"):
        (path := tmp_path / "file.toml").write_text(text)
        load_scenario(path) if "devices" in tomllib.loads(text) else load_settings(config=path)


def start(lab, arguments, *more):
    server = lab.run(*arguments, "--listen", "127.0.0.1:0", *more)
    server.wait_for_log("listening on")
    return server


def script(code):
    """Runs a snippet among the names that a training script would have, and gives its accuracy."""
    dataset, model = blobs(), net()
    loader = DataLoader(dataset, 200)

    def train(model, loader):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for inputs, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()

    def test(model, loader):
        return tuple(score(model, loader.dataset)[1].values())

    names = {"model": model, "dataset": dataset, "loader": loader, "held_out": loader}
    exec(code, names | {"train": train, "test": test})
    return test(model, loader)[1]


@pytest.mark.parametrize(
    ("page", "number"),
    [("README.md", 0), ("docs/client.md", 0), ("docs/client.md", 2), ("docs/from-flower.md", 1)],
)
def test_a_script_joins_the_readmes_server(lab, page, number):
    (lab.folder / "net.py").write_text("from tests.simulator.parts import net as build\n")
    serve, invite = commands("README.md")[:2]
    server = start(lab, serve, "--rounds", 10)
    lab.run(*invite).result()
    code = "from trisafed.client import Client\n" + blocks(page, "python")[number]
    assert lab.spawn(lambda: script(code)).result() > 0.9
    assert server.wait() == 0


def test_the_readmes_way_with_tables(lab):
    _, invite, serve, client, predict, _ = commands("README.md")
    inputs, targets = blobs()[:200]
    rows = [
        f"{a:.3f},{b:.3f},{c:.3f},kind {t}"
        for (a, b, c, *_), t in zip(inputs.tolist(), targets.tolist(), strict=True)
    ]
    for name in ("patients.csv", "new-patients.csv"):
        (lab.folder / name).write_text("\n".join(["age,weight,dose,outcome", *rows, ""]))
    server = start(lab, serve, "--rounds", 15)
    for site in ("clinic-a", "clinic-b"):
        lab.run(*(word.replace("clinic-a", site) for word in invite)).result()
        lab.run(*(word.replace("clinic-a", site) for word in client))
    assert server.wait() == 0
    (export,) = re.findall(r"`trisafed (export [^`]*)`", (ROOT / "README.md").read_text())
    lab.run(*export.split()).result()
    (predicted := lab.run(*predict)).result()
    guesses = [line.split(",")[1] for line in predicted.out.splitlines()[1:]]
    assert sum(row.endswith(guess) for row, guess in zip(rows, guesses, strict=True)) > 130


def test_the_readmes_simulation(lab):
    (command := lab.run(*commands("README.md")[-1], "--workers", 1)).result()
    assert float(re.search(r"accuracy (\S+),", command.out)[1]) > 0.5


def test_the_simulator_from_python(lab):
    (code,) = blocks("docs/simulator.md", "python")
    (process := lab.spawn(lambda: exec(code, {}))).result()
    assert "'accuracy'" in process.out


def test_the_server_from_python(lab):
    code = blocks("docs/client.md", "python")[-1]

    def serve():
        os.environ["TRISAFED_SERVER__LISTEN"] = "127.0.0.1:0"
        exec(code, {"model": net(), "test": [0], "accuracy": lambda model, test: 0.5})

    server = lab.spawn(serve)
    wait_for(lambda: lab.run("invite", "clinic-a", "--state", "run").wait() == 0)
    lab.spawn(lambda: script(blocks("README.md", "python")[0])).result()
    server.result()
    assert load_file(lab.folder / "model.safetensors").keys() == net().state_dict().keys()

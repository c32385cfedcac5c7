"""The commands and code in the README and the docs, as they are written there."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from tests.harness import PATIENCE, ROOT, wait_for
from tests.models import adding, three
from tests.raw_client import RawClient
from tests.simulator.parts import blobs, net
from tests.snippets import PAGES, Block, Reader, blocks
from tests.watching import get
from trisafed.client import Client
from trisafed.common.configuration import load_settings
from trisafed.common.supervised import score
from trisafed.server.network.certificates import Authority
from trisafed.server.observing.status import read_status
from trisafed.server.storage.database import Database
from trisafed.simulator import load_scenario

NOT_RUN = {
    Block("README.md", "make demo"): "it installs, and runs these tests. See test_demo.py",
    Block("docs/architecture.md", "PushUpdate"): "a diagram",
    Block("docs/from-flower.md", "NumPyClient"): "Flower's code, and Flower is not installed",
    Block("docs/observing.md", "lacks its quorum"): "output, with no command",
    Block("docs/observing.md", "proxy_pass"): "it needs nginx. See test_live_page.py",
    Block("docs/quality.md", "benchmarks.suite"): "a long benchmark. See test_suite.py",
    Block("docs/reliability.md", "benchmarks.damage"): "a long benchmark. See test_damage.py",
    Block("docs/reliability.md", "benchmarks.faults"): "a long benchmark. See test_fault_run.py",
    Block("docs/reliability.md", "benchmarks.soak"): "a long benchmark",
    Block("docs/results.md", "benchmarks.study"): "hours of benchmark",
    Block("docs/speed.md", "benchmarks.exchange"): "it installs rivals. See test_benchmarks.py",
}
RUN = []
PAIR = "--rounds 1 --min-clients 2"  # a lone site would wait some seconds for others
SHORT = "--rounds 1 --workers 1 --set train.epochs=1 --set schedule.concurrency=4"


def runs(page, **phrases):
    """Hands a test the page's block that holds each phrase, or each in turn of a list of them."""

    def mark(test):
        for name, some in phrases.items():
            named = [Block(page, phrase) for phrase in ([some] if isinstance(some, str) else some)]
            RUN.extend(named)
            test = pytest.mark.parametrize(name, named, ids=[name] * len(named))(test)
        return test

    return mark


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_run_or_has_a_reason(page):
    known = [block.text for block in [*RUN, *NOT_RUN] if block.page == page]
    assert [text for _, text in blocks(page) if text not in known] == []


@pytest.mark.parametrize("page", PAGES)
def test_every_toml_block_loads(page, tmp_path):
    for text in (text for language, text in blocks(page) if language == "toml"):
        (path := tmp_path / "file.toml").write_text(text)
        load_scenario(path) if "devices" in tomllib.loads(text) else load_settings(config=path)


@pytest.fixture
def reader(lab):
    with Reader(lab) as reader:
        for module in ("net.py", "my_project.py", "pkg/mod.py"):
            reader.write(module, "from tests.simulator.parts import net as build\n")
        yield reader


def script(code):
    """Runs a snippet among the names that a training script would have, and gives its accuracy."""
    dataset, model = blobs(), net()
    loader = DataLoader(dataset, 200)

    def train(model, loader):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()

    def test(model, loader):
        return tuple(score(model, loader.dataset)[1].values())

    names = {"model": model, "dataset": dataset, "loader": loader, "held_out": loader}
    exec(code, names | {"Client": Client, "train": train, "test": test})
    return test(model, loader)[1]


def start_script(lab, code):
    return lab.spawn(lambda: script(code))


def write_patients(folder):
    inputs, targets = blobs()[:200]
    rows = [
        f"N-{n},{a:.3f},{b:.3f},{c:.3f},kind {targets[n]}"
        for n, (a, b, c, *_) in enumerate(inputs.tolist())
    ]
    for name in ("patients.csv", "new-patients.csv"):
        (folder / name).write_text("\n".join(["patient_id,age,weight,dose,outcome", *rows, ""]))
    return rows


def stored_settings(state):
    with closing(Database(state)) as database:
        return database.get("settings")


@runs("README.md", commands="--model net:build", code="for task in client")
def test_the_readmes_script_joins_its_server(lab, reader, commands, code):
    serve, invite = commands.lines
    server = reader.start(serve, "--epochs 10")
    reader.run(invite)
    assert start_script(lab, code.text).result() > 0.9
    assert server.wait() == 0


@runs("README.md", commands="--model table")
@runs("docs/data.md", session="$ trisafed predict")
def test_the_readmes_way_with_tables(lab, reader, commands, session):
    serve, client, predict = commands.lines
    rows = write_patients(lab.folder)
    server = reader.start(serve, "--epochs 15")
    for site in ("clinic-a", "clinic-b"):
        reader.run(f"trisafed invite {site}")
        reader.start(client.replace("clinic-a", site))
    assert server.wait() == 0
    reader.run(re.search(r"`(trisafed export [^`]*)`", (ROOT / "README.md").read_text())[1])
    guesses = [line.split(",")[1] for line in reader.run(predict).splitlines()[1:]]
    assert sum(row.endswith(guess) for row, guess in zip(rows, guesses, strict=True)) > 130

    typed, _, header, *_ = session.lines
    printed = reader.run(typed.removeprefix("$ ").partition(" > ")[0]).splitlines()
    assert printed[0] == header
    assert printed[1].endswith(",N-0")


@runs("README.md", commands="trisafed simulate")
def test_the_readmes_simulation(reader, commands):
    (simulate,) = commands.lines
    assert float(re.search(r"accuracy (\S+),", reader.run(simulate, "--workers 1"))[1]) > 0.5


@runs("docs/client.md", code=["for task in client", ".fit(dataset)"])
def test_a_script_learns(lab, code):
    server = lab.server(net, "--rounds", 10, insecure=False)
    server.invite("clinic-a").rename(lab.folder / "clinic-a.invite")
    assert start_script(lab, code.text).result() > 0.9
    assert server.wait() == 0


@runs("docs/client.md", code="task.proximal()")
def test_the_loss_satisfies_a_run_that_asks_for_fedprox(lab, code):
    model, (x, y) = net(), blobs()[:50]
    server = lab.server(net, "--preset", "fedprox", "--rounds", 1)
    for task in Client(model=model, **server.access("a")):
        exec(code.text, names := {"F": nn.functional, "task": task, "model": model, "x": x, "y": y})
        names["loss"].backward()
        assert task.submit(examples=50)
    assert model[0].weight.grad.any()


@runs("docs/client.md", code="serve(settings")
def test_the_server_from_python(lab, code):
    text = code.text

    def serve():
        os.environ["TRISAFED_SERVER__LISTEN"] = "127.0.0.1:0"
        exec(text, {"model": net(), "test": [0], "accuracy": lambda model, test: 0.5})

    server = lab.spawn(serve)
    wait_for(lambda: lab.run("invite", "clinic-a", "--state", "run").wait() == 0)
    start_script(lab, Block("README.md", "for task in client").text).result()
    server.result()
    assert load_file(lab.folder / "model.safetensors").keys() == net().state_dict().keys()


@runs("docs/from-flower.md", commands="trisafed server", code="evaluate=evaluate")
def test_the_way_from_flower(lab, reader, commands, code):
    serve, invite, export = commands.lines
    server = reader.start(serve)
    for site in ("clinic-a", "clinic-b"):
        reader.run(invite.replace("clinic-a", site))
        client = start_script(lab, code.text.replace("clinic-a", site))
    assert client.result() > 0.9
    assert server.wait() == 0
    reader.run(export)
    (model := net()).load_state_dict(load_file(lab.folder / "model.safetensors"))
    assert score(model, blobs())[1]["accuracy"] > 0.9


@pytest.fixture
def images(lab, reader):
    """Dark and light pictures, and a model for them."""
    model = "nn.Sequential(nn.Flatten(), nn.Linear(64, 2))"
    reader.write("mymodel.py", f"from torch import nn\nbuild = lambda: {model}\n")
    for number in range(20):
        folder = lab.folder / "srv/images" / ("dark", "light")[number // 10]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 12 * number).save(folder / f"{number}.png")


@runs("docs/deployment.md", serving="--advertise", joining="/srv/images\n", fleet="--devices")
@runs("docs/deployment.md", health="trisafed health", tools="grpcurl")
@runs("docs/observing.md", scraping="scrape_configs")
def test_a_deployment(lab, reader, images, serving, joining, fleet, health, tools, scraping):
    serve, invite = serving.lines
    server = reader.start(serve, f"{PAIR} --set observe.dashboard={reader.dashboard}")
    for line in [invite, *fleet.lines]:
        reader.run(line)
    (join,) = joining.lines
    sensor = reader.start(join.replace("clinic-a", "sensor"))
    reader.run(join)
    sensor.result()
    assert "as sensor-1" in sensor.log

    (job,) = yaml.safe_load(reader.here(scraping.text))["scrape_configs"]
    token = Path(job["authorization"]["credentials_file"]).read_text().strip()
    (target,) = job["static_configs"][0]["targets"]
    wait_for(lambda: "trisafed_rounds_total 1.0" in get(f"http://{target}/metrics", token=token))

    # grpcurl is not a Python package, so the file that it would be given is tried from here.
    extract = tools.lines[0].replace("python", sys.executable, 1)
    subprocess.run(extract, shell=True, cwd=lab.folder, check=True)
    trust = grpc.ssl_channel_credentials((lab.folder / "ca.pem").read_bytes())
    with grpc.secure_channel(reader.address, trust) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        assert check(health_pb2.HealthCheckRequest(), PATIENCE).status == 1  # serving

    *over_tls, insecure = health.lines
    for line in over_tls:
        reader.run(line)
    server.kill()
    reader.start("trisafed server --model table --insecure")
    reader.run(insecure)


@runs("docs/deployment.md", serving="=TrisaFed server", joining="=TrisaFed client", own="key.pem")
def test_what_systemd_would_start_with_a_certificate_of_ones_own(
    lab, reader, images, serving, joining, own
):
    reader.write("server.toml", own.text + 'model = "mymodel:build"\n')
    (etc := lab.folder / "etc/trisafed").mkdir(parents=True)
    authority = Authority(etc)
    key, certificate = authority.issue(["127.0.0.1"])
    (etc / "key.pem").write_bytes(key)
    (etc / "fullchain.pem").write_bytes(certificate)
    (etc / "ca.pem").write_text(authority.certificate)

    serve, join = (
        line.removeprefix("ExecStart=/opt/trisafed/bin/")
        for line in serving.lines + joining.lines
        if line.startswith("ExecStart=")
    )
    reader.start(serve, PAIR)
    reader.run("trisafed invite clinic-a --state /var/lib/trisafed --out invite")
    reader.run("trisafed invite b --state /var/lib/trisafed")
    reader.start("trisafed client --invite b.invite --model mymodel:build --data /srv/images")
    (lab.folder / "var/lib/trisafed-client").mkdir()  # the unit's StateDirectory
    assert json.loads((lab.folder / "invite").read_text())["authority"] == authority.certificate
    reader.run(join.replace("${CREDENTIALS_DIRECTORY}", str(lab.folder)))
    saved = load_file(lab.folder / "var/lib/trisafed-client/model.safetensors")
    assert saved.keys() == {"1.weight", "1.bias"}


@runs("docs/extending.md", commands="own_parts:enough_data")
def test_a_selector_of_ones_own(lab, reader, commands):
    shutil.copy(ROOT / "examples/own_parts.py", lab.folder)
    write_patients(lab.folder)
    (serve,) = commands.lines
    server = reader.start(serve, PAIR)
    for site in "ab":
        reader.run(f"trisafed invite {site}")
        data = "--data patients.csv --label outcome"
        reader.start(f"trisafed client --invite {site}.invite --model table {data}")
    assert server.wait() == 0
    stored = stored_settings(lab.folder / "trisafed-state")
    assert stored["selection"]["name"] == "own_parts:enough_data"


@runs("docs/extending.md", config="torch.optim:SGD")
def test_an_optimizer_of_torchs(lab, reader, config):
    reader.write("run.toml", config.text)
    server = lab.server(three, "--preset", "fedavg", "--config", "run.toml", "--rounds", 2)
    # Nesterov's steps are 1 + 0.5 · 1 and 1 + 0.5 · 1.5.
    assert server.client("a", three, adding(1)).result()["w"].tolist() == [4.25, 5.25, 6.25]


@runs("docs/privacy.md", commands="privacy.epsilon")
def test_a_private_run(lab, reader, commands):
    inputs, targets = blobs()[:100]
    np.savez(lab.folder / "public.npz", x=inputs, y=targets)
    (serve,) = commands.lines
    server = reader.start(serve, "--rounds 1 --set schedule.round_seconds=0.2")
    reader.run("trisafed invite clinic-a")
    start_script(lab, Block("README.md", "for task in client").text).result()
    assert server.wait() == 0
    assert 0 < read_status(lab.folder / "trisafed-state")["epsilon"] < 8


@runs("docs/running.md", session="$ trisafed rollback")
def test_a_roll_back_prints_what_the_page_shows(lab, reader, session):
    server = lab.server(three, "--preset", "fedavg", state="trisafed-state")
    client = RawClient(server.address, "a", three())
    for _ in range(3):
        client.push(client.chunks(client.task()))
    client.task()
    typed = [line for line in session.lines if line.startswith("$ ")]
    assert "".join(f"{line}\n{reader.run(line[2:])}" for line in typed) == session.text


@runs("docs/settings.md", config='preset = "fedyogi"', commands="--config run.toml")
def test_settings_come_from_a_file_a_variable_and_a_flag(lab, reader, config, commands):
    model = "nn.ModuleDict({'body': nn.ModuleDict({'fc': nn.Linear(2, 2), 'bn': nn.LayerNorm(2)})"
    model += ", 'head': nn.Linear(2, 2)})"
    reader.write("mymodel.py", f"from torch import nn\nbuild = lambda: {model}\n")
    reader.write("run.toml", config.text)
    (serve,) = commands.lines
    reader.start(serve, "--model mymodel:build")
    stored = stored_settings(lab.folder / "trisafed-state")
    assert stored["optimizer"]["name"] == "fedyogi"
    assert stored["schedule"]["concurrency"] == 20
    assert stored["layers"]["local"] == ["head", "*.bn*"]


@runs("docs/simulator.md", commands="--scenario phones")
def test_the_simulators_commands(reader, commands):
    plain, as_json, table = (reader.run(line, SHORT) for line in commands.lines)
    assert "after 1 rounds" in plain
    assert json.loads(as_json)["rounds"] == 1
    assert re.findall(r"^\| (\w+)", table, re.M) == ["trisafed", "fedavg"]


@runs("docs/simulator.md", scenario="# clinics.toml", commands="--scenario clinics.toml")
def test_a_scenario_of_ones_own(lab, reader, scenario, commands):
    reader.write("clinics.toml", scenario.text)
    (compare,) = commands.lines
    table = reader.run(compare, SHORT)
    assert re.findall(r"^\| (\w+)", table, re.M) == ["default", "lean", "yogi"]
    assert (lab.folder / "clinics/table.md").read_text() == table


@runs("docs/simulator.md", code="load_scenario")
def test_the_simulator_from_python(lab, code):
    text = code.text
    (process := lab.spawn(lambda: exec(text, {}))).result()
    assert "'accuracy'" in process.out

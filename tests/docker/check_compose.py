"""The Dockerfile and the compose file on a real engine. Only `make docker` runs this."""

import json
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.error import URLError

import pytest
from safetensors.torch import load_file

from tests.harness import ROOT, wait_for
from tests.watching import get
from trisafed.common.models import DemoCnn

pytestmark = pytest.mark.timeout(3600)
PATIENCE = 600
PROJECT = "trisafed-check"  # so that the volumes of a demo that you ran are left alone


def docker(*words):
    done = subprocess.run(["docker", *map(str, words)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compose(*words):
    return docker("compose", "--project-name", PROJECT, *words)


def on_server(*words):
    return compose("exec", "-T", "server", *words)


def containers(service):
    return json.loads(docker("inspect", *compose("ps", "--all", "--quiet", service).split()))


def status():
    return json.loads(on_server("trisafed", "status", "--state", "/state", "--json"))


def dashboard():
    """The run as the dashboard shows it, through the published port."""
    url = re.findall(r"dashboard: (\S+)", compose("logs", "server"))[-1]
    with suppress(URLError, ConnectionError):
        return get(url, "api/run")
    return ""


def wait_for_updates(clients, since="1h"):
    def have_counted():
        log = compose("logs", "--since", since, "client")
        return len(set(re.findall(r"(client-\d+).* counts in round", log))) == clients

    wait_for(have_counted, PATIENCE)


@pytest.fixture(scope="module", autouse=True)
def built():
    compose("build")
    yield
    compose("down", "--rmi", "local")


@pytest.fixture(autouse=True)
def removed_afterwards():
    yield
    print(compose("logs", "--tail", 30))
    compose("down", "--volumes")


def test_up_scale_crash_resume_and_export(tmp_path, monkeypatch):
    compose("up", "--detach")
    (server,) = containers("server")
    assert server["State"]["Health"]["Status"] == "healthy"
    assert on_server("id", "-u") == "10001\n"
    assert on_server("stat", "--format", "%u %a", "/state") == "10001 700\n"
    wait_for_updates(4)
    wait_for(lambda: "device-4" in dashboard(), PATIENCE)

    compose("up", "--detach", "--scale", "client=5")
    wait_for_updates(5)

    # `docker kill` would count as a stop, which no restart policy undoes.
    reached = status()["round"]
    crash = "import os; os.kill(int(open('/proc/1/task/1/children').read()), 9)"
    for container in (server, containers("client")[0]):
        subprocess.run(["docker", "exec", container["Id"], "python", "-c", crash])
    wait_for(lambda: containers("server")[0]["RestartCount"] == 1, PATIENCE)
    wait_for(lambda: containers("client")[0]["RestartCount"] == 1, PATIENCE)
    wait_for_updates(5, since=containers("server")[0]["State"]["StartedAt"])
    wait_for(lambda: "device-5" in dashboard(), PATIENCE)
    wait_for(lambda: status()["round"] > reached, PATIENCE)
    reached = status()["round"]

    compose("stop")
    assert {c["State"]["ExitCode"] for c in containers("server") + containers("client")} == {0}
    compose("down")
    monkeypatch.setenv("ROUNDS", str(reached + 40))
    compose("up", "--detach")
    assert int(re.search(r"after round (\d+)", compose("logs", "server"))[1]) >= reached
    clients = [client["Id"] for client in containers("client")]
    assert docker("wait", *clients).split() == ["0"] * 4
    final = status()
    assert final["round"] >= reached + 40 and final["metrics"]["accuracy"] > 0.5
    assert sorted(c["name"] for c in final["clients"]) == [f"device-{n}" for n in range(1, 6)]

    on_server("trisafed", "export", "/state", "/tmp/model.safetensors")
    compose("cp", "server:/tmp/model.safetensors", tmp_path)
    DemoCnn().load_state_dict(load_file(tmp_path / "model.safetensors"))


def test_it_trains_where_docker_has_a_proxy(tmp_path, monkeypatch):
    proxy = "http://127.0.0.1:3128"  # a container's own loopback, where nothing listens
    usual = Path(os.environ.get("DOCKER_CONFIG", Path.home() / ".docker"))
    engine = docker("context", "inspect", "--format", "{{.Endpoints.docker.Host}}").strip()
    (tmp_path / "cli-plugins").symlink_to(usual / "cli-plugins")
    proxies = {"default": {"httpProxy": proxy, "httpsProxy": proxy}}
    (tmp_path / "config.json").write_text(json.dumps({"proxies": proxies}))
    monkeypatch.setenv("DOCKER_HOST", os.environ.get("DOCKER_HOST", engine))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    compose("up", "--detach", "--scale", "client=2")
    assert on_server("printenv", "https_proxy") == f"{proxy}\n"
    wait_for_updates(2)


def test_the_extras_can_be_built_in():
    docker("build", "--build-arg", "EXTRAS=tables,images", "--tag", PROJECT, ".")
    try:
        docker("run", "--rm", "--entrypoint", "python", PROJECT, "-c", "import PIL, pyarrow")
    finally:
        docker("image", "rm", PROJECT)

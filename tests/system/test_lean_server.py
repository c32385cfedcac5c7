"""What keeps a server's memory small: no torch in it, and large transfers that take turns."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.harness import PATIENCE, ROOT, wait_for
from tests.models import adding
from tests.raw_client import RawClient
from trisafed.client import Client
from trisafed.server.export import export


def mixed():
    print("chatter on stdout")
    model = torch.nn.Module()
    model.w = torch.nn.Parameter(torch.tensor([1, 2, 3], dtype=torch.bfloat16))
    model.frozen = torch.nn.Parameter(torch.tensor([7.0]), requires_grad=False)
    model.register_buffer("count", torch.tensor(2**53 + 1))
    return model


def broken():
    raise ValueError("no such backbone")


def crashing():
    os._exit(9)


def quitting():
    sys.exit()


def asking():
    threading.Thread(target=threading.Event().wait).start()
    return torch.nn.ParameterDict({input(): torch.zeros(1)})


def wide():
    return torch.nn.ParameterDict({"w": torch.zeros(2**22 + 128)})


@pytest.fixture
def start(tmp_path):
    """Not forked, unlike the lab's servers, which have torch from their parent."""
    servers = []

    def start(build, *flags):
        command = [sys.executable, "-m", "trisafed.cli", "server", "--insecure", *flags]
        command += ["--listen", "127.0.0.1:0", "--state", tmp_path / "state"]
        command += ["--model", f"tests.system.test_lean_server:{build.__name__}"]
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
        servers.append(subprocess.Popen(command, cwd=ROOT, text=True, **pipes))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()
        server.communicate()


def test_a_server_founds_trains_and_resumes_without_loading_torch(start, tmp_path):
    for rounds in (2, 3):
        server = start(mixed, "--rounds", str(rounds), "--preset", "fedavg", "--keep-serving")
        line = next(line for line in server.stderr if "listening on" in line)
        address, model = line.partition("listening on ")[2].split()[0], mixed()
        for task in Client(address, model, insecure=True, name="a", state=tmp_path):
            model.w.data += 1
            task.submit(1)
        assert "libtorch" not in Path(f"/proc/{server.pid}/maps").read_text()
        server.terminate()
        assert server.wait(PATIENCE) == 0
    export(tmp_path / "state", tmp_path / "out.safetensors")
    exported = {name: t.tolist() for name, t in load_file(tmp_path / "out.safetensors").items()}
    assert exported == {"w": [4, 5, 6], "frozen": [7], "count": 2**53 + 1}
    assert "holds a run of another model" in start(wide, "--preset", "fedavg").stderr.read()


def test_a_build_may_read_stdin_and_leave_a_thread_running(start, tmp_path):
    server = start(asking)
    print("typed", file=server.stdin, flush=True)
    assert any("listening on" in line for line in server.stderr)
    export(tmp_path / "state", tmp_path / "out.safetensors")
    assert list(load_file(tmp_path / "out.safetensors")) == ["typed"]


@pytest.mark.parametrize(
    ("build", "cause"),
    [(broken, "no such backbone"), (crashing, "status 9"), (quitting, "status 0")],
)
def test_a_model_that_cannot_be_built_gives_one_message(start, build, cause):
    server = start(build)
    (message,) = server.stderr.read().splitlines()
    assert cause in message
    assert server.wait() == 1


def test_stalled_uploads_do_not_keep_their_turns(lab):
    settings = {"schedule.min_clients": 10, "schedule.buffer": 5, "limits.stall_seconds": 1000}
    server = lab.server(wide, "--preset", "fedavg", "--rounds", 1, settings=settings)
    stalled = [RawClient(server.address, f"stalled-{n}", wide()) for n in range(5)]
    go, over = lab.folder / "go", threading.Event()

    def work(task, model):
        wait_for(go.exists)
        adding(1)(task, model)

    clients = [server.client(f"client-{n}", wide, work) for n in range(5)]

    def header_only(client):
        task = client.task()
        assert task.await_turn
        yield client.chunks(task)[0]
        over.wait()

    calls = [client.start_push(header_only(client)) for client in stalled]
    try:
        for call in calls:
            call.initial_metadata()  # each has had a turn, though there are only four
        go.touch()
        for client in clients:
            assert client.result()["w"].unique().tolist() == [1]
    finally:
        over.set()

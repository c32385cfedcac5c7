import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.harness import ROOT, wait_for
from tests.simulator.parts import ALONE, SMALL
from trisafed.simulator import load_scenario, simulate


@pytest.fixture
def cluster(tmp_path_factory):
    """Two nodes with a core each, on loopback. Ray would replace 127.0.0.1 by a public address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    folder = tmp_path_factory.mktemp("r")
    ray = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1"]
    ray += [
        "--object-store-memory=80000000",
        "--disable-usage-stats",
    ]
    environment = os.environ | {
        "RAY_AUTH_TOKEN": secrets.token_hex(),
    }
    # Apart from the user's own Ray, and short enough for the names of sockets.
    environment["RAY_TMPDIR"] = scratch = tempfile.mkdtemp()
    # Without this file, Ray asks cloud metadata addresses, even with usage stats off.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
    environment["HOME"] = scratch
    nodes = []
    try:
        for flags in (
            [
                "--head",
                "--node-ip-address=127.0.0.2",
                f"--port={port}",
                "--include-dashboard=false",
            ],
            [f"--address=127.0.0.2:{port}", "--node-ip-address=127.0.0.3"],
        ):
            log = folder / f"{len(nodes)}.log"
            with log.open("w") as file:
                nodes.append(
                    psutil.Popen(
                        [*ray, *flags],
                        cwd=ROOT,
                        env=environment | {"PYTHONUNBUFFERED": "1"},
                        stdout=file,
                        stderr=subprocess.STDOUT,
                        start_new_session=True,
                    )
                )
            wait_for(lambda log=log: "runtime started" in log.read_text() or nodes[-1].poll())
            assert nodes[-1].poll() is None, log.read_text()
        yield f"127.0.0.2:{port}", environment
    finally:
        for process in [
            p
            for node in nodes
            if node.poll() is None
            for p in (*node.children(recursive=True), node)
        ]:
            with suppress(psutil.Error):
                process.kill()
        shutil.rmtree(scratch, ignore_errors=True)


def simulate_on(cluster, scenario):
    address, environment = cluster
    command = [sys.executable, "-m", "trisafed.cli", "simulate", "--scenario", scenario, "--json"]
    return subprocess.run(
        [*command, "--ray", address],
        cwd=scenario.parent,
        env=environment | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )


def test_a_ray_cluster_of_two_nodes_gives_the_same_result_and_reports_a_dead_worker(
    tmp_path, small, cluster
):
    (tmp_path / "own.py").write_text(
        "import os, pathlib\n"
        "from trisafed.client.trainer import train\n"
        "def loop(model, data, task):\n"
        f"    pathlib.Path({str(tmp_path)!r}, f'parent-{{os.getppid()}}').touch()\n"
        "    return train(model, data, task)\n"
    )
    small.write_text(f'loop = "own:loop"\n{SMALL}')
    done = simulate_on(cluster, small)
    assert done.returncode == 0, done.stderr
    assert "not writable" not in done.stderr
    assert len(list(tmp_path.glob("parent-*"))) == 2  # each node's raylet had a worker that trained
    small.write_text(SMALL)
    local = simulate(load_scenario(small), machines=ALONE)
    assert json.loads(done.stdout)["curve"] == [point.row() for point in local.curve]

    (tmp_path / "dying.py").write_text("import os\ndef loop(*_): os._exit(1)\n")
    small.write_text(f'loop = "dying:loop"\n{SMALL}')
    failed = simulate_on(cluster, small)
    assert failed.returncode == 1, failed.stderr
    assert "error: a worker on the Ray cluster failed" in failed.stderr
    assert "Traceback" not in failed.stderr

"""Runs one system once, and measures it from outside, in the same way for all."""

import json
import os
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks.exchange.catalogue import SYSTEMS
from benchmarks.exchange.network import Network, free_port, is_listening
from benchmarks.exchange.processes import Gauge, Tree
from benchmarks.exchange.systems.workload import Work

FEWEST_ROUNDS = 3  # the first includes start-up, and the last only marks the end of the one before

_SAMPLE_SECONDS = 0.2
_NO_TELEMETRY = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
}


@dataclass(frozen=True)
class Case:
    system: str
    model: str
    clients: int
    rounds: int
    link: float | None = None  # Mbit/s


@dataclass(frozen=True)
class Result:
    round_seconds: float  # the median
    rounds_seconds: list[float]
    server_cpu_seconds: float  # for each round
    server_mib: float
    serving_mib: float  # without processes that ended before the clients started
    client_mib: float
    server_imports_mib: float | None  # known for the systems that announce it
    client_imports_mib: float | None
    megabytes: float  # for each round, both ways, over all clients
    error: float


def measure(case: Case, timeout: float) -> Result:
    system = SYSTEMS[case.system]
    if case.link and system.starts_clients:
        raise RuntimeError("it starts its own clients, so they cannot be given links")
    python, script = system.python(), Path(__file__).parent / "systems" / system.script
    tasks = case.rounds * case.clients
    gauges = {"server": Gauge(), "0": Gauge()}  # sampling every client would slow the work
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        network = Network(stack, case.link)
        work = Work(case.model, case.clients, case.rounds, str(folder), network.host, free_port())
        environment = _environment(work, python)
        trees, deadline = {}, time.monotonic() + timeout

        def start(role, prefix):
            command = [*prefix, python, script, role, system.variant]
            trees[role] = stack.enter_context(Tree(command, environment, folder / f"{role}.log"))

        def processes(role):
            family = trees[role].processes() if role in trees else []
            if not system.starts_clients:
                return family
            with suppress(psutil.Error, KeyError):
                return [psutil.Process(_announced(folder, role)["pid"])]
            return []

        def progress():
            return f"{len(_lines(folder))} of {tasks} tasks began"

        def wait_until(condition, pause=_SAMPLE_SECONDS):
            done = False
            while not done:
                if time.monotonic() > deadline:
                    raise TimeoutError(progress() + trees["server"].tail())
                time.sleep(pause)
                done = trees["server"].root.poll() is not None or condition()
                for role, gauge in gauges.items():
                    gauge.sample(processes(role))
                for tree in trees.values():
                    tree.require_no_failure()

        start("server", network.server)
        starting_mib = 0
        if not system.starts_clients:
            pid = trees["server"].root.pid
            wait_until(lambda: (folder / "ready").exists() and is_listening(pid, work.port), 0.01)
            starting_mib, gauges["server"] = gauges["server"].peak_mib, Gauge()
            for number in range(case.clients):
                start(str(number), network.client(number))
        wait_until(lambda: not system.exits and len(_lines(folder)) >= tasks)
        records = [json.loads(line) for line in _lines(folder)]
        if len(records) != tasks:
            raise RuntimeError(progress() + trees["server"].tail())
        imports = [_announced(folder, role).get("mib") for role in gauges]
    return _summarise(case, records, *gauges.values(), starting_mib, imports)


def _environment(work: Work, python: Path) -> dict[str, str]:
    kept = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    return kept | {
        **_NO_TELEMETRY,
        "EXCHANGE_WORK": json.dumps(asdict(work)),
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(Path(__file__).parent / "systems"),
        "HOME": work.folder,  # peers leave settings and logs there
        "TMPDIR": work.folder,
    }


def _announced(folder: Path, role: str) -> dict[str, float]:
    path = folder / f"{role}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _lines(folder: Path) -> list[str]:
    return [line for log in folder.glob("client-*.jsonl") for line in log.read_text().splitlines()]


def _summarise(case, records, server, client, starting_mib, imports) -> Result:
    (error,) = (record["error"] for record in records if "error" in record)
    if not error <= SYSTEMS[case.system].tolerance:
        raise RuntimeError(f"the final model is off by {error:.3g} of the way that it moved")
    rounds = [[r for r in records if r["round"] == number] for number in range(2, case.rounds + 1)]
    # A round starts when its first client has the model.
    starts = [min(tasks, key=lambda task: task["time"]) for tasks in rounds]
    times = [start["time"] for start in starts]
    # A shaped client counts its own link. On loopback, any one of them sees all traffic.
    before, after = (rounds[0], rounds[-1]) if case.link else (starts[:1], starts[-1:])
    moved = sum(task["bytes"] for task in after) - sum(task["bytes"] for task in before)
    cpu_before, cpu_after = np.interp([times[0], times[-1]], *zip(*server.cpu, strict=True))
    seconds = np.diff(times).tolist()
    return Result(
        median(seconds),
        seconds,
        float(cpu_after - cpu_before) / len(seconds),
        max(starting_mib, server.peak_mib),
        server.peak_mib,
        client.peak_mib,
        *imports,
        moved / len(seconds) / 1e6,
        error,
    )

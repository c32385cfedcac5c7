"""Runs one system once, and measures it from outside, in the same way for all. Linux only."""

import json
import os
import re
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from benchmarks.exchange.catalogue import System
from benchmarks.exchange.systems.workload import Work

_SAMPLE_SECONDS = 0.2


@dataclass(frozen=True)
class Result:
    round_seconds: float
    server_cpu_seconds: float  # for each round
    server_mib: float
    client_mib: float
    megabytes: float  # for each round, both ways
    error: float


class Tree:
    """A process with its descendants."""

    def __init__(self, command, environment, log):
        with log.open("w") as output:
            self.root = psutil.Popen(
                command, env=environment, cwd=log.parent, stdout=output, stderr=subprocess.STDOUT
            )
        self.log, self.peak_mib, self.cpu = log, 0.0, []
        self._seen = {}

    def sample(self):
        peak = 0
        with suppress(psutil.Error):
            for process in [self.root, *self.root.children(recursive=True)]:
                with suppress(psutil.Error, OSError, TypeError):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peak += int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
                    self._seen[process] = sum(process.cpu_times()[:2])
        self.peak_mib = max(self.peak_mib, peak)
        self.cpu.append((time.time(), sum(self._seen.values())))
        if self.root.poll():
            raise RuntimeError(f"{self.log.name} ended in failure:\n{self.log.read_text()[-3000:]}")

    def kill(self):
        for process in [*self._seen, self.root]:
            with suppress(psutil.Error):
                process.kill()
        self.root.wait()


def measure(system: System, model: str, clients: int, rounds: int, timeout: float) -> Result:
    command = [system.python(), Path(__file__).parent / "systems" / system.script]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        work = Work(model, clients, rounds, str(folder), "127.0.0.1", _free_port())
        environment = os.environ | {
            "EXCHANGE_WORK": json.dumps(asdict(work)),
            "FLWR_TELEMETRY_ENABLED": "0",
        }
        trees, deadline = [], time.monotonic() + timeout

        def start(role):
            trees.append(
                Tree([*command, role, system.variant], environment, folder / f"{role}.log")
            )
            stack.callback(trees[-1].kill)

        def wait_until(condition):
            while not condition():
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{system.script} took over {timeout} s")
                time.sleep(_SAMPLE_SECONDS)
                for tree in trees[:2]:  # sampling every client would take time from the work
                    tree.sample()

        start("server")
        wait_until(lambda: (folder / "ready").exists() and _is_listening(work))
        for number in range(clients):
            start(str(number))
        wait_until(lambda: trees[0].root.poll() is not None)
        records = [json.loads(line) for log in folder.glob("client-*.jsonl") for line in log.open()]
    return _summarise(records, work, system, server=trees[0], client=trees[1])


def _summarise(records, work, system, server, client) -> Result:
    if len(records) != work.rounds * work.clients:
        raise RuntimeError(f"{system.script} ran {len(records)} tasks, not one a client and round")
    (error,) = (record["error"] for record in records if "error" in record)
    if not error <= system.tolerance:
        raise RuntimeError(f"{system.script} ended with a model that is off by {error}")
    # A round starts when its first client has the model. The first includes start-up.
    starts = [
        min((record for record in records if record["round"] == number), key=lambda r: r["time"])
        for number in range(2, work.rounds + 1)
    ]
    first, last, count = starts[0], starts[-1], len(starts) - 1
    cpu_first, cpu_last = np.interp([first["time"], last["time"]], *zip(*server.cpu, strict=True))
    return Result(
        round_seconds=median(np.diff([start["time"] for start in starts])),
        server_cpu_seconds=(cpu_last - cpu_first) / count,
        server_mib=server.peak_mib,
        client_mib=client.peak_mib,
        megabytes=(last["bytes"] - first["bytes"]) / count / 1e6,
        error=error,
    )


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _is_listening(work: Work) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((work.host, work.port)) == 0

"""Updates a second, and what each costs the server, as the connected clients grow in number.

The model is the small one, with the default wire formats and no TLS. All clients are in this
process: if its own CPU share nears 100%, it is the limit, and the server could take more.
"""

import argparse
import asyncio
import json
import tempfile
import time
from contextlib import closing
from pathlib import Path

from safetensors.torch import load_file

from benchmarks.crowd.fleet import Fleet
from benchmarks.crowd.server import Server, small
from benchmarks.exchange.processes import memory_mib
from benchmarks.exchange.report import figure, markdown
from benchmarks.exchange.systems.workload import STEP
from trisafed.cli.process import allow_many_connections
from trisafed.common.settings import Wire
from trisafed.server.export import export
from trisafed.server.storage.database import Database

PRESETS = ("fedavg", "trisafed")
PATIENCE = 300
JOINING_AT_ONCE = 100


async def watch(server: Server, seconds: float) -> dict[str, float]:
    """From the close of one round to the close of another, leaving out the first."""
    marks, rounds, updates = [], 0, 0
    with closing(Database(server.state)) as database:
        while not marks or marks[-1][0] - marks[0][0] < seconds:
            await asyncio.sleep(0.05)
            if closed := database.rounds(after=rounds):
                rounds = closed[-1]["round"]
                updates += sum(share["weight"] > 0 for new in closed for share in new["shares"])
                server_cpu = sum(server.root.cpu_times()[:2])
                marks.append((time.monotonic(), updates, server_cpu, time.process_time()))
    elapsed, updates, server_cpu, own_cpu = (
        last - first for first, last in zip(marks[0], marks[-1], strict=True)
    )
    return {
        "updates_per_second": updates / elapsed,
        "server_cpu_ms": server_cpu / updates * 1000,
        "server_mib": memory_mib(server.root.pid)["VmHWM"],
        "connections": sum(c.status == "ESTABLISHED" for c in server.root.net_connections()),
        "clients_cpu_share": own_cpu / elapsed,
    }


async def crowd(server: Server, clients: int, seconds: float) -> dict[str, float]:
    fleet, devices = Fleet(server.address, small()), []
    async with asyncio.timeout(seconds + PATIENCE), asyncio.TaskGroup() as group:
        for number in range(clients):
            devices.append(group.create_task(fleet.device(f"device-{number}")))
            while number - fleet.joined >= JOINING_AT_ONCE:
                await asyncio.sleep(0.01)
        result = await watch(server, seconds)
        for device in devices:
            device.cancel()
    return result | {"retries": fleet.retries}


def require_right_model(state: Path, preset: str) -> None:
    """Under fedavg each round moves it by a step. Damping and shallow rounds move it less."""
    path = state / "model.safetensors"
    rounds, final = export(state, path), load_file(path)
    least = 0.98 if preset == "fedavg" else 0.02
    for name, start in small().state_dict().items():
        moved = float((final[name] - start).mean()) / (STEP * rounds)
        if not least <= moved <= 1.02:
            raise RuntimeError(f"tensor {name} moved by {moved:.3g} steps a round")


def measure(preset: str, clients: int, seconds: float) -> dict:
    flags = f"--insecure --preset {preset} --min-clients {clients}"
    flags += f" --set wire.upload={Wire().upload} --set wire.download={Wire().download}"
    with tempfile.TemporaryDirectory() as folder:
        with Server(Path(folder) / "state", "small", *flags.split()) as server:
            result = asyncio.run(crowd(server, clients, seconds))
        require_right_model(server.state, preset)
    return {"preset": preset, "clients": clients, **result}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[20, 2000])
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=PRESETS)
    parser.add_argument("--seconds", type=float, default=15, help="the least time to measure for")
    parser.add_argument("--json", type=Path, help="write the results here, after each run")
    options = parser.parse_args()
    allow_many_connections()
    header = ["preset", "connections", "updates a second", "server CPU ms an update"]
    print(markdown([*header, "server MiB", "clients' CPU", "retries"], []))
    results = []
    for preset in options.presets:
        for clients in options.clients:
            results.append(run := measure(preset, clients, options.seconds))
            first = next(other for other in results if other["preset"] == preset)
            cost = run["server_cpu_ms"]
            print(
                f"| {preset} | {run['connections']:,} | {figure(run['updates_per_second'])}"
                f" | {figure(cost)} ({figure(cost / first['server_cpu_ms'])}×)"
                f" | {figure(run['server_mib'])} | {run['clients_cpu_share']:.0%}"
                f" | {run['retries']:,} |",
                flush=True,
            )
            if options.json:
                options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()

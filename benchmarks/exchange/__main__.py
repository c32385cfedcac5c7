"""python -m benchmarks.exchange --help"""

import argparse

from benchmarks.exchange.catalogue import SYSTEMS
from benchmarks.exchange.measure import measure
from benchmarks.exchange.systems.workload import SHAPES
from rich.console import Console
from rich.table import Table

parser = argparse.ArgumentParser(description="Time synchronous rounds with no training in them.")
parser.add_argument("systems", nargs="*", default=list(SYSTEMS), help=", ".join(SYSTEMS))
parser.add_argument("--model", choices=SHAPES, default="large")
parser.add_argument("--clients", type=int, default=8)
parser.add_argument("--rounds", type=int, default=10)
parser.add_argument("--timeout", type=float, default=1800)
arguments = parser.parse_args()

table = Table(
    "system", "round s", "× first", "server CPU s", "server MiB", "client MiB", "MB", box=None
)
results = []
for name in arguments.systems:
    result = measure(
        SYSTEMS[name], arguments.model, arguments.clients, arguments.rounds, arguments.timeout
    )
    results.append(result)
    table.add_row(
        name,
        f"{result.round_seconds:.4g}",
        f"{result.round_seconds / results[0].round_seconds:.2f}",
        f"{result.server_cpu_seconds:.3g}",
        f"{result.server_mib:.0f}",
        f"{result.client_mib:.0f}",
        f"{result.megabytes:.4g}",
    )
Console(width=110).print(table)

"""The demo's progress, read from the run's own record."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from trisafed.cli.demo.fleet import Device
from trisafed.common.text import byte_count
from trisafed.server.observing.record import describe_privacy, describe_scope, read
from trisafed.server.observing.status import read_status

_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 60
_ROUNDS_SHOWN = 5


class Progress:
    def __init__(self, state: Path, devices: Sequence[Device]) -> None:
        self._state, self._devices = state, devices
        self.rounds: list[dict[str, Any]] = []
        self.scores: list[dict[str, Any]] = []
        self._activated: dict[str, Mapping[str, Any]] = {}
        self.refresh()

    def refresh(self) -> None:
        self.status = read_status(self._state)
        with read(self._state) as record:
            new = record.rounds(after=len(self.rounds))
            self.scores += record.scores("server", self.scores[-1]["round"] if self.scores else -1)
        self.rounds += new
        self._activated |= {task["client"]: task for record in new for task in record["activated"]}

    def headline(self) -> str:
        status = self.status
        accuracy = f"{status['metrics']['accuracy']:.1%}" if status["metrics"] else "-"
        spent = status["epsilon"]
        privacy = "" if spent is None else f"  {describe_privacy(spent, status['epsilon_budget'])}"
        return (
            f"{status['seconds']:.0f} s  round {status['round']}  accuracy {accuracy}{privacy}"
            f"  {byte_count(status['bytes_up'])} up  {byte_count(status['bytes_down'])} down"
        )

    def line(self) -> str:
        """For output that is not a terminal."""
        last = self.rounds[-1]
        chosen = ", ".join(f"{t['client']} ({self._why(t)})" for t in last["activated"][:2])
        staleness = " ".join(str(share["staleness"]) for share in last["shares"])
        return (
            f"{self.headline()}  {_scope(last)}  staleness {staleness}  activated {chosen or '-'}"
        )

    def __rich__(self) -> Group:
        step = len(self.scores) // _CURVE_WIDTH + 1
        accuracies = [score["metrics"]["accuracy"] for score in self.scores[::step]]
        curve = "".join(_BARS[min(int(value * len(_BARS)), len(_BARS) - 1)] for value in accuracies)
        head = Text(self.headline(), style="bold"), Text(curve, style="green")
        return Group(*head, "", self._device_table(), "", self._round_table())

    def _why(self, task: Mapping[str, Any]) -> str:
        if self.status["epsilon_budget"]:
            return "all train in a private run"
        if task["sre"] is None:
            return "never trained"
        return f"SRE {task['sre']:.3f}, waited {task['waited']:.1f} s"

    def _device_table(self) -> Table:
        table = _table("device", "speed", "classes", "examples", "now", "last activated because")
        clients = {client["name"]: client for client in self.status["clients"]}
        for device in self._devices:
            client, task = clients.get(device.name, {}), self._activated.get(device.name)
            table.add_row(
                device.name,
                f"{1 / device.slowdown:.0%}",
                " ".join(map(str, device.classes)),
                str(client.get("examples", "-")),
                client.get("state", "starting"),
                self._why(task) if task else "-",
                style="cyan" if client.get("state") == "training" else None,
            )
        return table

    def _round_table(self) -> Table:
        table = _table("round", "scope", "uploaded", "device (staleness)")
        for record in self.rounds[-_ROUNDS_SHOWN:]:
            shares = record["shares"]
            table.add_row(
                str(record["round"]),
                _scope(record),
                byte_count(sum(share["bytes"] for share in shares)),
                "  ".join(
                    f"{s['client'].removeprefix('device-')} ({s['staleness']})" for s in shares
                ),
            )
        return table


def _table(*columns: str) -> Table:
    return Table(*columns, box=None, pad_edge=False, header_style="dim")


def _scope(record: Mapping[str, Any]) -> str:
    return describe_scope(record["shares"]) or str(record["cause"])

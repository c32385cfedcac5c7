"""The network that a run happens in. Namespaces need no root, and end with their processes."""

import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

_SERVER = "10.77.0.1"


class Network:
    """A loopback of the run's own, so that no other traffic is counted and none gets out.

    With `mbit`, each client has a namespace to itself, and a link of that rate in each direction.
    """

    def __init__(self, stack: ExitStack, mbit: float | None) -> None:
        self._stack, self._mbit = stack, mbit
        self.host = _SERVER if mbit else "127.0.0.1"
        self.server: list[str] = []  # what to put before a command
        try:
            self.server = _enter(self._hold(["unshare", "--user", "--map-root-user", "--net"]))
        except OSError as error:  # as in many containers; the machine's loopback will do
            if mbit:
                raise RuntimeError(f"shaped links need network namespaces: {error}") from None
        if mbit:
            _run(self.server, f"ip address add {_SERVER} dev lo")

    def client(self, number: int) -> list[str]:
        if not self._mbit:
            return self.server
        pid = self._hold([*self.server, "unshare", "--net"])
        own, link = f"10.77.{1 + number // 250}.{1 + number % 250}", f"link{number}"
        _run(self.server, f"ip link add {link} type veth peer name shaped netns {pid}")
        burst = max(2**13, int(self._mbit * 1e6 / 8 / 100))  # 10 ms, and never below a few packets
        for side, device, near, far in (
            (self.server, link, _SERVER, own),
            (_enter(pid), "shaped", own, _SERVER),
        ):
            _run(side, f"ip address add {near} peer {far} dev {device}")
            _run(side, f"ip link set {device} up")
            shape = f"tbf rate {self._mbit}mbit burst {burst} latency 100ms"
            _run(side, f"tc qdisc add dev {device} root {shape}")
        return _enter(pid)

    def _hold(self, unshare: list[str]) -> int:
        """Starts a process that keeps a new namespace open until its input closes."""
        pipe = subprocess.PIPE
        command = [*unshare, "sh", "-c", "ip link set lo up && echo && exec cat"]
        holder = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
        self._stack.enter_context(holder)
        if not holder.stdout.readline():
            raise OSError(holder.stderr.read().strip())
        return holder.pid


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(pid: int, port: int) -> bool:
    """Whether anything listens on the port, in the namespace of that process."""
    rows = []
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            rows += map(str.split, Path(f"/proc/{pid}/net/{table}").read_text().splitlines())
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def _enter(pid: int) -> list[str]:
    return ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]


def _run(prefix: list[str], command: str) -> None:
    done = subprocess.run([*prefix, *command.split()], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command}: {done.stderr.strip()}")

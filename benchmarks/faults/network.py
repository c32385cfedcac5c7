"""Hosts in network namespaces of their own, on a bridge that leads nowhere else."""

import ctypes
import json
import os
import secrets
import socket
import subprocess
from pathlib import Path

SERVER = 0  # clients are hosts 1, 2, ...
_CLONE_NEWNET = 0x40000000


def _run(command, script=None):
    done = subprocess.run(command.split(), input=script, text=True, capture_output=True, check=True)
    return done.stdout


class Loopback:
    """For where namespaces cannot be made. Its links never fail."""

    has_links = False

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.server_address = f"127.0.0.1:{probe.getsockname()[1]}"

    def enter(self, host):
        pass

    def heal(self):
        return 0

    def close(self):
        pass


class Namespaces:
    """Needs root, iproute2 and nftables."""

    has_links = True

    def __init__(self, clients):
        self._prefix = f"trisafed-{secrets.token_hex(3)}"
        self._made, self._impaired = [], set()
        self.server_address = f"{_address(SERVER)}:50051"
        try:
            self._wire(clients)
            self._drop(SERVER, 1, "numgen random mod 100 < 1 quota over 1 bytes")  # can it?
            self.heal()
        except BaseException:
            self.close()
            raise

    def _wire(self, clients):
        hub = self._add("hub")
        _run(f"ip -n {hub} link add switch up type bridge")
        for host in range(clients + 1):
            name = self._add(host)
            _run(f"ip -n {hub} link add port{host} type veth peer name eth0 netns {name}")
            _run(f"ip -n {hub} link set port{host} master switch up")
            _run(f"ip -n {name} address add {_address(host)}/24 dev eth0")
            _run(f"ip -n {name} link set eth0 up")

    def _add(self, host):
        _run(f"ip netns add {self._prefix}-{host}")
        self._made.append(f"{self._prefix}-{host}")
        return self._made[-1]

    def enter(self, host):
        """Move this process, before it has threads."""
        os.environ["no_grpc_proxy"] = _address(SERVER)  # noqa: SIM112
        with Path(f"/run/netns/{self._prefix}-{host}").open() as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "setns failed")

    def partition(self, client):
        self._drop(SERVER, client)
        self._drop(client, SERVER)

    def lose_packets(self, client, percent):
        self._drop(SERVER, client, f"numgen random mod 100 < {percent}")
        self._drop(client, SERVER, f"numgen random mod 100 < {percent}")

    def cut_after(self, receiver, sender, size):
        self._drop(receiver, sender, f"quota over {size} bytes")

    def dropped(self, host):
        listing = json.loads(self._nft(host, "-j list counters"))["nftables"]
        return sum(entry["counter"]["packets"] for entry in listing if "counter" in entry)

    def heal(self):
        """Returns how many packets were dropped."""
        dropped = sum(map(self.dropped, self._impaired))
        while self._impaired:
            self._nft(self._impaired.pop(), "delete table ip faults")
        return dropped

    def _drop(self, receiver, sender, condition=""):
        # On arrival, since a sender's TCP would be told of the drop.
        script = f"""
            add table ip faults
            add counter ip faults dropped
            add chain ip faults arriving {{ type filter hook input priority 0; }}
            add rule ip faults arriving ip saddr {_address(sender)} {condition} \
                counter name dropped drop
        """
        self._nft(receiver, "-f -", script)
        self._impaired.add(receiver)

    def _nft(self, host, arguments, script=None):
        return _run(f"ip netns exec {self._prefix}-{host} nft {arguments}", script)

    def close(self):
        while self._made:
            _run(f"ip netns delete {self._made.pop()}")


def _address(host):
    return f"10.77.0.{host + 1}"


def best_network(clients):
    try:
        return Namespaces(clients)
    except (OSError, subprocess.CalledProcessError):
        return Loopback()

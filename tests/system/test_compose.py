"""docker-compose.yml without Docker: each service's own command, with folders for volumes.

Each container gets a network namespace where the machine permits it, and loopback otherwise.
"""

import ctypes
import json
import os
import re
import shlex
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import yaml

from tests.harness import ROOT, wait_for
from tests.watching import get
from trisafed.cli.demo.fleet import plan_fleet
from trisafed.cli.main import main
from trisafed.common.addresses import host_of
from trisafed.common.data.sources import open_source
from trisafed.common.invite import Invite
from trisafed.server.observing.status import read_status

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[1])


def mounts(service):
    """{folder in the container: volume}"""
    return {mount.split(":")[1]: mount.split(":")[0] for mount in SERVICES[service]["volumes"]}


class Loopback:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._address = f"127.0.0.1:{free.getsockname()[1]}"

    def namespace(self, container, connected):
        return None

    def resolve(self, word):
        word = re.sub(r"=0\.0\.0\.0:\d+$", "=127.0.0.1:0", word)
        return re.sub(r"^(0\.0\.0\.0|server):\d+$", self._address, word)


class Bridge:
    """A namespace for each container, joined in one more. The machine's own is never touched."""

    def __init__(self, stack):
        self._stack, self._holders = stack, {}
        self._hub = self._hold()
        self._ip(self._hub, "link add name hub type bridge", "link set dev hub up")
        self.namespace("server-1", connected=True)  # first, which makes it 10.0.0.1

    def namespace(self, container, connected):
        if container not in self._holders:
            pid = self._holders[container] = self._hold()
            if connected:
                number = len(self._holders)
                self._ip(
                    self._hub,
                    f"link add name port{number} type veth peer name eth0 netns {pid}",
                    f"link set dev port{number} master hub up",
                )
                self._ip(pid, f"address add 10.0.0.{number}/24 dev eth0", "link set dev eth0 up")
        return f"/proc/{self._holders[container]}/ns/net"

    def resolve(self, word):
        return re.sub(r"^server:", "10.0.0.1:", word)

    def _hold(self):
        """The namespace lasts until `cat` loses its input, so a killed test leaves none."""
        command = ["unshare", "--net", "sh", "-c", "ip link set dev lo up && echo && exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self._stack.enter_context(holder).stdout.readline():
            raise PermissionError("no network namespaces")
        return holder.pid

    def _ip(self, pid, *commands):
        for command in commands:
            subprocess.run(["nsenter", "-t", str(pid), "-n", "ip", *command.split()], check=True)


class Compose:
    def __init__(self, lab, network):
        self._lab, self._network = lab, network
        self.variables, self.containers = {}, {}

    def volume(self, name):
        (path := self._lab.folder / "volumes" / name).mkdir(parents=True, exist_ok=True)
        return path

    def up(self, **scale):
        for service, definition in SERVICES.items():
            for needed, wish in definition.get("depends_on", {}).items():
                if wish["condition"] == "service_healthy":
                    wait_for(lambda needed=needed: self.is_healthy(needed))
                else:
                    assert wish["condition"] == "service_completed_successfully"
                    self.containers[f"{needed}-1"].result()
            replicas = scale.get(service, definition.get("deploy", {}).get("replicas", 1))
            command = re.sub(
                r"\$\{(\w+):-(\w+)\}",
                lambda found: self.variables.get(found[1], found[2]),
                definition["command"],
            )
            for container in (f"{service}-{number + 1}" for number in range(replicas)):
                if container not in self.containers or not self.containers[container].is_alive:
                    words = [*ENTRYPOINT, *shlex.split(command)]
                    self.containers[container] = self.execute(container, *words)

    def execute(self, container, *words):
        assert words[0] == "trisafed"
        service = container.rpartition("-")[0]
        arguments = [self._translate(service, word) for word in words]
        return self.call(container, lambda: _run(arguments))

    def call(self, container, job):
        definition = SERVICES[container.rpartition("-")[0]]
        namespace = self._network.namespace(container, definition.get("network_mode") != "none")
        # As where Docker has a proxy. Nothing listens on a container's own loopback.
        environment = {"https_proxy": "http://127.0.0.1:3128", **definition["environment"]}
        environment["no_grpc_proxy"] = host_of(
            self._network.resolve(f"{environment['no_grpc_proxy']}:0")
        )

        def inside():
            os.environ.update(environment)
            if namespace:
                assert ctypes.CDLL(None).setns(os.open(namespace, os.O_RDONLY), 0) == 0
            return job()

        return self._lab.spawn(inside, container)

    def is_healthy(self, service):
        form, *words = SERVICES[service]["healthcheck"]["test"]
        assert form == "CMD"
        return self.execute(f"{service}-1", *words).wait() == 0

    def clients(self):
        return [process for name, process in self.containers.items() if name.startswith("client")]

    def kill(self):
        for process in self.containers.values():
            process.kill()

    def _translate(self, service, word):
        if not word.startswith("/"):
            return self._network.resolve(word)
        _, folder, *rest = Path(word).parts  # a path outside the service's volumes fails here
        return str(self.volume(mounts(service)[f"/{folder}"]).joinpath(*rest))


def _run(arguments):
    sys.argv = arguments
    main()


@pytest.fixture
def compose(lab):
    with ExitStack() as stack:
        try:
            network = Bridge(stack)
        except (OSError, subprocess.CalledProcessError):
            network = Loopback()
        print(f"network: {type(network).__name__}")
        yield Compose(lab, network)


def shake_hands(invite):
    """With Python's own TLS, as a witness that is not gRPC."""
    context = ssl.create_default_context(cadata=invite.authority)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.set_alpn_protocols(["h2"])
    host, _, port = invite.address.rpartition(":")
    with context.wrap_socket(socket.create_connection((host, port)), server_hostname=host) as tls:
        return tls.selected_alpn_protocol()


def test_up_scale_kill_and_resume(compose):
    def status():
        return read_status(compose.volume("state"))

    def shares():
        """{name: (images, their checksum)}, once each running client has had an update counted."""
        found = {}
        for client in compose.clients():
            client.wait_for_log("counts in round")
            name, count, checksum = client.wait_for_log(r"(\S+) holds (\d+) images (\S+)").groups()
            found[name] = (int(count), checksum)
        return found

    def known_to_server():
        return {client["name"]: client["examples"] for client in status()["clients"]}

    sizes = {"device-1": 450, "device-2": 483, "device-3": 225, "device-4": 408, "device-5": 450}
    compose.up()
    assert sorted(shares()) == ["device-1", "device-2", "device-3", "device-4"]
    invite = Invite.load(compose.volume("invites") / "device.invite")
    assert compose.call("client-1", lambda: shake_hands(invite)).result() == "h2"
    plain = ("trisafed", "health", "--insecure", "--server", invite.address)
    assert "no healthy server" in compose.execute("client-1", *plain).error()

    url = compose.containers["server-1"].wait_for_log(r"dashboard: (\S+)")[1]
    compose.call("server-1", lambda: wait_for(lambda: "device-4" in get(url, "api/run"))).result()

    compose.up(client=5)
    first_shares = shares()
    assert len({checksum for _, checksum in first_shares.values()}) == 5
    wait_for(lambda: known_to_server() == sizes and status()["round"])

    compose.kill()
    assert not compose.is_healthy("server")
    reached = status()["round"]
    compose.up(client=5)
    assert f"after round {reached}\n" in compose.containers["server-1"].log
    assert shares() == first_shares
    wait_for(lambda: known_to_server() == sizes and status()["round"] > reached)

    # The run ends with this restart, and the last one finds it over.
    compose.variables["ROUNDS"] = str(reached)
    for _ in range(2):
        compose.kill()
        compose.up(client=5)
        assert [client.wait() for client in compose.clients()] == [0] * 5
        assert status()["ended"] and compose.is_healthy("server")
    compose.containers["server-1"].signal(signal.SIGTERM)
    assert compose.containers["server-1"].wait() == 0

    for volume in mounts("client").values():
        for path in filter(Path.is_file, compose.volume(volume).rglob("*")):
            assert b"PRIVATE KEY" not in path.read_bytes()


def test_the_shares_of_the_sample_are_disjoint():
    targets = open_source("sample").load(None).targets
    shares = [device.indices for device in plan_fleet(targets, 16)]
    assert torch.cat(shares).sort().values.tolist() == list(range(len(targets)))
    assert targets[torch.cat(shares[:4])].unique().tolist() == list(range(10))


def test_only_the_dashboard_is_published_and_only_on_loopback():
    (port,) = (port for service in SERVICES.values() for port in service.get("ports", ()))
    assert port == "127.0.0.1:8050:8050"
    assert "observe.dashboard=0.0.0.0:8050" in SERVICES["server"]["command"]


def test_the_image_is_not_root_and_owns_each_volume():
    assert re.findall(r"^USER (.*)", DOCKERFILE, re.MULTILINE) == ["10001"]
    owned = re.search(r"--owner trisafed .*", DOCKERFILE)[0].split()
    assert {folder for service in SERVICES for folder in mounts(service)} <= set(owned)


def test_exist_ok_keeps_only_the_invite_that_was_asked_for(lab):
    server, other = (lab.server("cnn", state=state, insecure=False) for state in ("a", "b"))
    path, foreign = (each.invite("fleet", "--devices", 3) for each in (server, other))
    written = path.read_bytes()

    def again(out, devices):
        flags = ("--state", server.state, "--out", out, "--devices", devices, "--exist-ok")
        return lab.run("invite", "fleet", *flags)

    assert again(path, 3).wait() == 0
    assert "made for 'fleet' with --devices 3" in again(path, 4).error()
    assert "knows no such invite" in again(foreign, 3).error()
    lab.run("revoke", "fleet", "--state", server.state).result()
    assert "revoked" in again(path, 3).error()
    assert path.read_bytes() == written


def test_health_tells_its_server_from_another(lab):
    server, other = (lab.server("cnn", state=state, insecure=False) for state in ("a", "b"))
    check = ("health", "--invite", server.invite("watcher"))
    assert lab.run(*check).wait() == 0
    assert "no healthy server" in lab.run(*check, "--server", other.address).error()
    server.freeze()
    assert "no healthy server" in lab.run(*check, "--timeout", 0.2).error()

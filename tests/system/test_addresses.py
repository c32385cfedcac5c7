"""What a user is told when devices and server do not find each other."""

import socket
import ssl
import threading
from contextlib import suppress

import pytest
from torch import nn

from tests.harness import PATIENCE
from tests.models import three
from trisafed.client import Client, TrisaFedError
from trisafed.common.invite import Invite


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


def failure(folder, address):
    Invite(address=address, name="a", secret="s").save(folder / "a.invite")
    with pytest.raises(TrisaFedError) as caught:
        next(iter(Client(folder / "a.invite", three(), give_up_after=0)))
    return str(caught.value).removeprefix("gave up after 0 s: ")


def use_proxy(monkeypatch, port):
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("no_grpc_proxy", "")


def test_an_invite_to_loopback_is_named_as_the_likely_mistake(tmp_path, closed_port):
    assert failure(tmp_path, f"127.0.0.1:{closed_port}") == (
        f"cannot reach the server at 127.0.0.1:{closed_port} (Connection refused;"
        " if it is on another machine, correct `address` in the invite)"
    )


def test_a_dead_proxy_is_not_taken_for_the_server(tmp_path, closed_port, monkeypatch):
    use_proxy(monkeypatch, closed_port)
    assert failure(tmp_path, "fl.test:50051") == (
        "cannot reach the server at fl.test:50051 (Connection refused, at"
        f" 127.0.0.1:{closed_port}; check the address, the server's --listen, and any firewall"
        " or proxy)"
    )


def test_a_proxy_that_routes_by_name_sees_the_host_without_the_port(tmp_path, monkeypatch):
    names = []
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.sni_callback = lambda _socket, name, _context: names.append(name)

    def tunnel():
        with proxy.accept()[0] as connection, connection.makefile("rb") as request:
            while request.readline().strip():
                pass
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
            with suppress(ssl.SSLError):  # it has no certificate
                tls.wrap_socket(connection, server_side=True)

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy.settimeout(PATIENCE)
        use_proxy(monkeypatch, proxy.getsockname()[1])
        thread = threading.Thread(target=tunnel)
        thread.start()
        failure(tmp_path, "fl.test:50051")
        thread.join()
    assert names == ["fl.test"]


def test_the_server_says_who_can_reach_it_and_when_invites_fall_behind(lab):
    first = lab.server(three, insecure=False)
    first.invite("a")
    assert "only this machine can join; for others, give --listen 0.0.0.0:" in first.log
    same = first.restart()
    assert same.address
    assert "earlier invites" not in same.log
    moved = same.restart("--advertise", "fl.test:1")
    assert f"to fl.test:1, but only this machine can reach {moved.address};" in moved.log
    assert f"earlier invites point to {first.address};" in moved.log
    assert "devices cannot dial 0.0.0.0:1;" in moved.restart("--advertise", "0.0.0.0:1").error()


def test_a_model_with_other_names_is_shown_both(lab):
    access = lab.server(three).access("a")
    with pytest.raises(TrisaFedError, match=r"'0\.w' is in this client's .* which has 'w';"):
        next(iter(Client(model=nn.Sequential(three()), **access)))

"""Networks and systems that are unlike a developer's."""

import _thread
import asyncio
import logging
import socket
import ssl
import sys
import threading
from contextlib import suppress

import pytest

from tests.harness import wait_for
from tests.models import adding, three
from trisafed.client import Client
from trisafed.common.invite import Invite


def sign_in_page(address, identity):
    """It speaks plain HTTP, or TLS if it has a certificate."""

    async def answer(reader, writer):
        with suppress(OSError):
            await reader.read(1)
            writer.write(b"HTTP/1.1 302 Found\r\nLocation: /sign-in\r\n\r\n")
            await reader.read()

    async def listen():
        tls = identity and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if tls:
            tls.load_cert_chain(identity)
            tls.set_alpn_protocols(["h2"])
        await (await asyncio.start_server(answer, *address.split(":"), ssl=tls)).serve_forever()

    return lambda: asyncio.run(listen())


def test_a_client_that_has_reached_its_server_outlasts_a_sign_in_page(lab):
    other = lab.server(three, insecure=False, state="other")
    server = lab.server(three, "--min-clients", 2, "--rounds", 1, insecure=False)
    client = server.client("a", three, adding(1))
    address = server.address
    server.wait_for_client("a")
    wait_for(lambda: list(lab.folder.glob("devices/*/servers/*")) and other.address)
    server.kill()

    page = lab.spawn(sign_in_page(address, None))
    client.wait_for_log("has no TLS.*sign-in page.*trying again")
    page.kill()
    page = lab.spawn(sign_in_page(address, other.state / "authority.pem"))
    client.wait_for_log("certificate does not verify.*sign-in page.*trying again")
    restarted = server.client("a", three, adding(1))  # as when a laptop starts in a hotel
    restarted.wait_for_log("sign-in page.*trying again")
    restarted.kill()
    page.kill()

    server.restart().client("b", three, adding(1))
    assert (client.result()["w"] > three().w).all()


def test_a_name_that_only_the_system_resolves(lab, monkeypatch):
    """To the system this is loopback, and to gRPC's own resolver it is a name for DNS."""
    server = lab.server(three, insecure=False)
    invite = Invite.load(server.invite("a"))
    address = server.address.replace("127.0.0.1", "0x7f.1")
    invite.model_copy(update={"address": address}).save(path := lab.folder / "named.invite")
    monkeypatch.setenv("no_grpc_proxy", "0x7f.1")

    def job():
        return next(iter(Client(path, three(), give_up_after=0))).round

    assert lab.spawn(job).result() == 1


def test_ctrl_c_before_joining_needs_no_wait_to_be_broken(lab):
    """As on Windows, the handler is due, but no signal ends the main thread's wait."""

    def job():
        def interrupt(_record):
            wait_for(lambda: sys._current_frames()[main].f_code.co_name in ("get", "_take"))
            _thread.interrupt_main()

        main = threading.get_ident()
        logging.getLogger("trisafed").addFilter(interrupt)
        with socket.socket() as unheard, pytest.raises(KeyboardInterrupt):
            unheard.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{unheard.getsockname()[1]}"
            next(iter(Client(address, three(), insecure=True, name="a")))

    lab.spawn(job).result()

"""`serve()` inside another program, and what `trisafed health` says of the wrong server."""

import asyncio
import os
import signal
import threading

import pytest

from tests.harness import wait_for
from tests.models import adding, three
from trisafed.client import Client
from trisafed.common.configuration import load_settings
from trisafed.server.daemon import serve
from trisafed.server.observing.status import read_status


def test_a_notebook_serves_is_interrupted_and_serves_again(lab):
    state, address = lab.folder / "state", lab.folder / "address"
    values = {"server.state": state, "server.listen": "127.0.0.1:0", "server.insecure": True}

    async def cells():
        settings, handler = load_settings(overrides=values), signal.getsignal(signal.SIGINT)
        with pytest.raises(ZeroDivisionError):
            serve(settings, three(), on_ready=lambda _: 1 / 0)
        serve(settings, three(), on_ready=address.write_text)
        serve(settings, three(), on_ready=lambda _: os.kill(os.getpid(), signal.SIGINT))
        wait_for(lambda: "run" not in [thread.name for thread in threading.enumerate()])
        return signal.getsignal(signal.SIGINT) == handler

    notebook = lab.spawn(lambda: asyncio.run(cells()))
    wait_for(lambda: (address.exists() and address.read_text()) or not notebook.is_alive)
    model = three()
    for task in Client(address.read_text(), model, insecure=True, name="a"):
        if task.round == 4:
            break
        adding(1)(task, model)
    notebook.signal(signal.SIGINT)
    assert notebook.result()
    assert read_status(state)["round"] == 3
    assert any(state.glob("models/snapshot-3-*"))  # which only a clean stop takes


def test_health_names_a_server_that_is_not_the_invites(lab):
    own, other = (lab.server(three, state=name, insecure=False) for name in "ab")
    check = ("health", "--invite", own.invite("watcher"), "--server")
    assert "not the one that made this invite" in lab.run(*check, other.address).error()
    assert "has no TLS" in lab.run(*check, lab.server(three).address).error()

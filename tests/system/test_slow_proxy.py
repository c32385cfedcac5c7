"""Transfers through a proxy that holds more than the link behind it carries in a ping's time."""

import asyncio
import sys
from contextlib import suppress

import torch

from tests.models import holding
from trisafed.client import Client, connection, link
from trisafed.common.configuration import load_settings
from trisafed.common.protocol import channel_options
from trisafed.server.daemon import serve
from trisafed.server.network import presence

BYTES_PER_SECOND = 600_000
HEARTBEAT, SILENCE = 0.1, 3  # the model takes longer than SILENCE


def two_megabytes():
    return holding(w=torch.zeros(520_000))


async def trickle(reader, writer):
    """It reads at once and writes slowly. What it holds is lost when the sender hangs up."""
    loop, free_at, is_open = asyncio.get_running_loop(), 0, True
    with suppress(OSError):
        while data := await reader.read(2**14):
            free_at = max(free_at, loop.time()) + len(data) / BYTES_PER_SECOND
            loop.call_at(free_at, lambda data=data: is_open and writer.write(data))
    is_open = False
    writer.close()


async def relay(server):
    async def connect(near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_connection(*server.split(":"))
        await asyncio.gather(trickle(near_reader, far_writer), trickle(far_reader, near_writer))

    listener = await asyncio.start_server(connect, "127.0.0.1")
    print(listener.sockets[0].getsockname()[1], file=sys.stderr, flush=True)
    await listener.serve_forever()


def test_neither_end_of_a_slow_transfer_takes_the_other_for_dead(lab):
    def server():
        presence.HEARTBEAT_SECONDS = HEARTBEAT
        overrides = {
            "server.listen": "127.0.0.1:0",
            "server.insecure": True,
            "limits.silence_seconds": SILENCE,
        }
        serve(load_settings("fedavg", overrides=overrides), two_megabytes())

    def client():
        link.HEARTBEAT_SECONDS = HEARTBEAT
        connection.channel_options = lambda **_: channel_options(SILENCE / 3, SILENCE * 2 / 3)
        tasks = iter(Client(f"127.0.0.1:{port}", two_megabytes(), insecure=True, name="a"))
        return next(tasks).submit(examples=1)

    address = lab.spawn(server).wait_for_log(r"listening on (\S+)")[1]
    port = lab.spawn(lambda: asyncio.run(relay(address))).wait_for_log(r"(\d+)\n")[1]
    assert lab.spawn(client).result() is True

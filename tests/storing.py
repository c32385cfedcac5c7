"""For tests of state folders. Under fedavg, each round adds 1 to a weight that starts at 1."""

import pytest

from tests.models import three
from tests.raw_client import RawClient
from trisafed.common.errors import TrisaFedError

FEDAVG = ("--preset", "fedavg")


def flip(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x40
    path.write_bytes(data)


def contents(state):
    files = (path for path in state.rglob("*") if path.is_file())
    return {p: p.read_bytes() for p in files if p.name not in ("run.db-shm", "server.lock")}


def refusal(job, *arguments):
    with pytest.raises(TrisaFedError) as caught:
        job(*arguments)
    return str(caught.value)


def train(server, rounds):
    """Returns the client, once the last of those rounds is stored and it has a further task."""
    client = RawClient(server.address, "a", three())
    task = client.task()
    for _ in range(rounds):
        client.push(client.chunks(task))
        task = client.task()
    return client, task


def goes_on(lab):
    """The first weight before and after one more round, and that round's number."""
    server = lab.server(three, *FEDAVG)
    before = server.exported()["w"][0].item()
    _, task = train(server, 1)
    return before, server.exported()["w"][0].item(), task.round - 1

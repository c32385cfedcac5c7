"""One run, copied at several moments as a kill or a clean stop leaves it."""

import shutil
import signal

import psutil
import torch

from tests.harness import wait_for
from tests.models import holding
from tests.raw_client import RawClient
from trisafed.common.proto import federation_pb2 as pb
from trisafed.server.steering import give_order

# The optimizer has moments, the model has an average, and every round is scored.
SETTINGS = {
    "optimizer.name": "fedadam",
    "schedule.buffer": 2,
    "schedule.quorum": 2,
    "evaluation.every": 1,
    "server.keep_versions": 2,
    "observe.dashboard": "",
}


def build():
    model = holding(wide=torch.zeros(512), w=torch.ones(3), frozen=torch.ones(64))
    model.frozen.requires_grad = False
    return model


class _Site:
    def __init__(self, server, name):
        self._client = RawClient(server.address, name, build(), evaluates=True)

    def train(self, value):
        while (message := self._client.receive()).HasField("evaluate"):
            number = message.evaluate.round
            metrics = {"accuracy": number // 3 / 1000}  # a new best in every third round
            self._client.send(score=pb.Score(round=number, examples=1, metrics=metrics))
        self._client.push(self._client.chunks(message.task, value))


def make_moments(lab, rounds, count, random):
    """Returns the copies, earliest first. Every third is of a server that was stopped."""
    server = lab.server(build, settings=SETTINGS, insecure=False)
    server.invite("kept"), server.invite("revoked")
    lab.run("revoke", "revoked", "--state", server.state).result()
    server.kill()
    server, moments = lab.server(build, settings=SETTINGS), []
    sites = [_Site(server, name) for name in "ab"]
    steps = sorted(random.sample(range(6, 2 * rounds), count))
    for step in range(steps[-1] + 1):
        sites[step % 2].train(random.uniform(0.5, 1))
        if step not in steps:
            continue
        is_stopped = len(moments) % 3 == 2
        copy = lab.folder / f"{len(moments)}-{'stopped' if is_stopped else 'killed'}"
        moments.append(copy)
        if not is_stopped:
            _copy_frozen(server, copy)
            continue
        if len(moments) == 6 and step % 2:
            kept = give_order(server.state, "rollback").rpartition(" ")[2].rstrip(".")
            give_order(server.state, "rollback", int(kept))
        server.signal(signal.SIGTERM)
        server.result()
        shutil.copytree(server.state, copy)
        server = server.restart()
        sites = [_Site(server, name) for name in "ab"]
    server.kill()
    return moments


def _copy_frozen(server, copy):
    """The files of a frozen process are those that a kill would leave."""
    server.freeze()
    wait_for(lambda: psutil.Process(server.pid).status() == psutil.STATUS_STOPPED)
    shutil.copytree(server.state, copy)
    server.signal(signal.SIGCONT)

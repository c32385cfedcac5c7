"""Median, trimmed mean and Multi-Krum."""

import io
import tracemalloc

import numpy as np
import pytest
import torch

from tests.models import holding
from tests.raw_client import RawClient
from trisafed.common.codecs import CODECS
from trisafed.common.configuration import load_settings
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.tensors import describe
from trisafed.server.learning import robust
from trisafed.server.learning.folding import Folding
from trisafed.server.learning.planning import plan_layout
from trisafed.server.rules.facts import RoundClosed, Share, Update

METHODS = ["median", "trimmed_mean", "multi_krum"]


def build():
    model = holding(early=torch.zeros(1024), late=torch.zeros(8192))
    model.register_buffer("mean", torch.zeros(1))
    model.register_buffer("steps", torch.tensor(0))
    return model


def push(client, task, value, codec, examples=1, buffers=True):
    """Adds `value` to the first element of each layer, and sets the buffers from it."""
    parts, pieces = [], []
    for index, group in enumerate(client.groups):
        if index in task.groups or (buffers and group.role != pb.Tensor.TRAINED):
            values = np.zeros(group.size, group.dtype)
            values[0] = 2**53 + abs(value) if group.role == pb.Tensor.COUNTER else value
            parts.append(pb.Part(group=index, codec=codec if group.roundable else "lossless"))
            pieces.append(
                CODECS[parts[-1].codec].encode(values, np.random.default_rng(0)).tobytes()
            )
    header = client.chunks(task, parts=parts, examples=examples)[0]
    return client.push([header, pb.UpdateChunk(pieces=pieces)])


@pytest.mark.parametrize(
    ("method", "of_five", "of_four", "steps"),
    [
        # Of −100, 1, 2, 4 and 9, and of the first four. A counter is the largest that is kept.
        ("median", 2, 1.5, 4),
        ("trimmed_mean", 7 / 3, 1.5, 9),
        ("multi_krum", 4, 7 / 3, 9),
    ],
)
def test_partial_and_compressed_updates_and_buffers(lab, method, of_five, of_four, steps):
    settings = {"aggregation.name": method, "aggregation.hostile": 0.2}
    settings |= {"schedule.synchronous": False, "schedule.buffer": 5}
    settings |= {"layers.phase": 2, "layers.warmup": 0}
    server = lab.server(build, "--preset", "fedavg", "--min-clients", 6, settings=settings)
    a, b, c, d, e, late = (RawClient(server.address, name, build()) for name in "abcdef")
    shallow_task = late.task()
    for client, value in ((a, 1), (b, 2), (c, 4), (d, 9)):
        push(client, client.task(), value, "int4")
    push(e, e.task(), -100, "int4", examples=10**9)
    tasks = {client: client.task() for client in (a, b, c, e)}
    model = server.exported()
    assert [model[name][0] for name in ("early", "late", "mean")] == pytest.approx(
        [of_five, 0, min(of_five, 7 / 3)]  # under Krum, buffers take the trimmed mean
    )
    assert model["steps"].item() == 2**53 + steps

    push(e, tasks[e], -100, "lossless")
    push(late, shallow_task, 9, "topk")
    for client, value, codec in ((c, 4, "topk"), (b, 2, "int8"), (a, 1, "int4")):
        assert push(client, tasks[client], value, codec) == 2
    assert a.task().round == 3
    model = server.exported()
    assert [model["early"][0], model["late"][0]] == pytest.approx([2 * of_five, of_four])
    assert not model["early"][1:].any() and not model["late"][1:].any()


def fold(method, rows, order):
    """The gradient of a round whose updates arrived in that order, and the memory that it took."""
    settings = load_settings("fedavg", overrides={"aggregation.name": method})
    layout = plan_layout(describe(holding(w=torch.zeros(rows.shape[1]))), settings.layers)
    files = {str(n): row.tobytes() for n, row in enumerate(rows)}
    updates = [Update(n, "", 0, 1, 0, parts=((0, "lossless"),), file=str(n)) for n in order]
    shares = tuple(Share(n, "", 1, 0, True, 0, 1, {}) for n in range(len(rows)))
    closed = RoundClosed(1, 0, 0, "count", shares, 1, 1, {}, ())
    weights = [layout[0].zeros()]
    folding = Folding(layout, weights, settings, closed, updates, lambda n: io.BytesIO(files[n]))
    tracemalloc.start()
    try:
        return folding.run()[0][0], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("method", METHODS)
def test_many_updates_in_any_order_and_in_bounded_memory(monkeypatch, method):
    rows = np.random.default_rng(0).standard_normal((100, 2**15), np.float32)  # 13 MB
    rows[:30] += 50
    whole, _ = fold(method, rows, range(100))
    monkeypatch.setattr(robust, "_TABLE_BYTES", 2**19)
    in_passes, peak = fold(method, rows, reversed(range(100)))
    expected = {
        "median": np.median(rows, axis=0),
        "trimmed_mean": np.sort(rows, axis=0)[30:70].mean(axis=0),
        "multi_krum": rows[30:].mean(axis=0),
    }
    assert np.allclose(-whole, expected[method], atol=1e-5)
    assert np.array_equal(whole, in_passes)
    assert peak < 5 * 2**19


@pytest.mark.parametrize("method", ["median", "multi_krum"])
def test_one_client_alone_cannot_set_a_buffer(lab, method):
    settings = {"aggregation.name": method}
    server = lab.server(build, "--preset", "fedavg", "--min-clients", 3, settings=settings)
    clients = [RawClient(server.address, name, build()) for name in "abc"]
    for number, client in enumerate(clients):
        push(client, client.task(), 5, "lossless", buffers=number == 0)
    clients[0].task()
    model = server.exported()
    assert (model["early"][0], model["mean"][0], model["steps"]) == (5, 0, 0)

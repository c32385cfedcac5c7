"""Updates that are wrong, repeated, cut short or out of order."""

import itertools
import math
import threading

import grpc
import pytest
import torch

from tests.harness import wait_for
from tests.models import adding, layered, three
from tests.raw_client import RawClient
from trisafed.common.proto import federation_pb2 as pb


def parts(*pairs):
    return [pb.Part(group=group, codec=codec) for group, codec in pairs]


def with_pieces(chunks, *pieces):
    return [chunks[0], pb.UpdateChunk(pieces=pieces)]


WRONG = {
    "'early' holds NaN or infinity": lambda c, t: c.chunks(t, math.nan),
    "holds NaN or infinity": lambda c, t: c.chunks(t, -math.inf),
    "absurdly large": lambda c, t: c.chunks(t, 1e30),
    "ended before its last piece": lambda c, t: c.chunks(t)[:-1],
    "more pieces": lambda c, t: [*c.chunks(t), pb.UpdateChunk(pieces=[b"x"])],
    "has 3 bytes where 4096 belong": lambda c, t: with_pieces(c.chunks(t), b"abc"),
    "holds no piece": lambda c, t: with_pieces(c.chunks(t)),
    "unknown codec 'zip'": lambda c, t: c.chunks(t, parts=parts((0, "zip"), (1, "lossless"))),
    "asks for trained groups [0, 1]": lambda c, t: c.chunks(t, parts=parts((0, "lossless"))),
    "groups below 2": lambda c, t: c.chunks(t, parts=parts((0, "lossless"), (7, "lossless"))),
    "example count is -5": lambda c, t: c.chunks(t, examples=-5),
    "example count is 0": lambda c, t: c.chunks(t, examples=0),
    "example count is 10000000000000": lambda c, t: c.chunks(t, examples=10**13),
    "entropy is -1": lambda c, t: c.chunks(t, entropy=-1),
    "entropy is 3": lambda c, t: c.chunks(t, entropy=3, labels=2),
    "SRE is nan": lambda c, t: c.chunks(t, report=pb.Report(sre=math.nan)),
    "SRE is -1": lambda c, t: c.chunks(t, report=pb.Report(sre=-1)),
    "from version 99": lambda c, t: c.chunks(t, version=99),
    "printable": lambda c, t: c.chunks(t, metrics={"a\n\x1b[2J": 1}),
    "65 metrics": lambda c, t: c.chunks(t, metrics={str(n): 1 for n in range(65)}),
}


def test_wrong_updates_are_refused_by_name_and_change_nothing(lab):
    server = lab.server(layered, "--preset", "fedavg", "--rounds", 1)
    for number, (cause, make) in enumerate(WRONG.items()):
        client = RawClient(server.address, f"faulty-{number}", layered())
        assert cause in client.refusal(make(client, client.task()))
        server.wait_for_log(f"refused an update from faulty-{number}")
        client.close()
    wait_for(lambda: not any((server.state / "uploads").iterdir()))
    assert server.status()["round"] == 0
    assert "\x1b" not in server.log
    assert server.client("honest", layered, adding(2)).result()["late"].unique().tolist() == [2]


def test_an_update_needs_its_own_open_task(lab):
    server = lab.server(three, "--preset", "fedavg", "--min-clients", 2)
    owner, other = (RawClient(server.address, name, three()) for name in ("owner", "other"))
    task, others_task = owner.task(), other.task()
    assert "not an open task of 'other'" in other.refusal(other.chunks(task, 100))
    assert "task 999 is not an open task" in other.refusal(other.chunks(pb.Task(id=999, round=1)))
    assert owner.push(owner.chunks(task, 1)) == other.push(other.chunks(others_task, 3)) == 1
    wait_for(lambda: server.status()["round"] == 1)
    assert server.exported()["w"].tolist() == [3, 4, 5]


def test_an_update_sent_twice_counts_once_even_across_a_crash(lab):
    server = lab.server(three, "--preset", "fedavg", "--min-clients", 2)
    a, b = (RawClient(server.address, name, three()) for name in "ab")
    update, task = a.chunks(a.task(), 6), b.task()
    assert [a.push(update), a.push(update)] == [1, 1]
    server = server.restart()
    a, b = (RawClient(server.address, name, three()) for name in "ab")
    assert a.push(update) == 1
    assert b.task().id == task.id  # work in flight survives
    assert b.push(b.chunks(task, 0)) == 1
    wait_for(lambda: server.status()["round"] == 1)
    assert a.push(update) == 1
    assert server.exported()["w"].tolist() == [4, 5, 6]


def halfway(client, task, release):
    """Starts an upload that stops after the first piece of the deep layer."""

    def chunks():
        yield from client.chunks(task, 100)[:3]
        release.wait(60)

    def push():
        try:
            client.push(chunks())
        except grpc.RpcError as error:
            thread.error = error

    thread = threading.Thread(target=push)
    thread.start()
    return thread


def test_a_cut_upload_leaves_nothing_and_can_be_sent_again(lab):
    server = lab.server(layered, "--preset", "fedavg")
    client, release = RawClient(server.address, "a", layered()), threading.Event()
    task = client.task()
    thread = halfway(client, task, release)
    wait_for(lambda: any((server.state / "uploads").iterdir()))
    client.close()
    thread.join()
    release.set()
    wait_for(lambda: not any((server.state / "uploads").iterdir()))
    client = RawClient(server.address, "a", layered())
    assert client.push(client.chunks(task, 2)) == 1
    wait_for(lambda: server.status()["round"] == 1)
    assert server.exported()["late"].unique().tolist() == [2]


def test_a_stalled_upload_frees_its_disk_and_its_slot(lab):
    settings = {"limits.stall_seconds": 1, "schedule.concurrency": 1}
    server = lab.server(layered, "--preset", "fedavg", "--rounds", 1, settings=settings)
    client, release = RawClient(server.address, "stalls", layered()), threading.Event()
    thread = halfway(client, client.task(), release)
    thread.join()
    release.set()
    assert "stalled for 1 s" in thread.error.details()
    wait_for(lambda: not any((server.state / "uploads").iterdir()))
    client.send(report=pb.Report(examples=0))
    client.send(skip=pb.Skip(task=2))
    honest = server.client("honest", layered, adding(2))
    assert honest.result()["late"].unique().tolist() == [2]


def test_an_upload_that_takes_too_long_is_ended(lab):
    server = lab.server(layered, "--preset", "fedavg", settings={"limits.transfer_seconds": 1})
    client, release = RawClient(server.address, "endless", layered()), threading.Event()
    thread = halfway(client, client.task(), release)
    thread.join()
    release.set()
    assert "limits.transfer_seconds" in thread.error.details()
    wait_for(lambda: not any((server.state / "uploads").iterdir()))
    server.wait_for_client("endless", discarded=1)


def test_the_order_of_arrival_changes_no_bit(lab):
    values = {"a": 1e8, "b": 3.3, "c": -1e8}
    results = []
    for order in itertools.islice(itertools.permutations(values), 0, None, 2):
        server = lab.server(three, "--preset", "fedavg", "--min-clients", 3, state="".join(order))
        clients = {name: RawClient(server.address, name, three()) for name in order}
        for name, client in clients.items():
            client.push(client.chunks(client.task(), values[name]))
        wait_for(lambda server=server: server.status()["round"] == 1)
        results.append(server.exported()["w"])
    assert all(torch.equal(result, results[0]) for result in results)


def test_metrics_are_averaged_over_those_that_report_them(lab):
    server = lab.server(three, "--preset", "fedavg", "--rounds", 1, "--min-clients", 3)
    server.client("a", three, adding(0, 1, {"loss": 4, "<b>f1</b>": 0.5}))
    server.client("b", three, adding(0, 3, {"loss": 8, "broken": math.nan}))
    server.client("c", three, adding(0, 100)).result()
    assert server.status()["training_metrics"] == {"loss": 7, "<b>f1</b>": 0.5}


def test_a_client_whose_training_diverges_is_told_and_goes_on(lab):
    server = lab.server(layered, "--rounds", 1)
    values = iter([math.nan, 2])
    client = server.client("a", layered, lambda task, model: adding(next(values))(task, model))
    assert client.result()["late"].unique().tolist() == pytest.approx([2])
    assert "'early' holds NaN or infinity; if training diverged" in client.log
    assert server.final_clients()["a"]["discarded"] == 1


@pytest.mark.parametrize(("change", "examples"), [(1e9, 100), (1e4, 100), (-1, 10**9)])
def test_one_faulty_client_cannot_wreck_the_default_preset(lab, change, examples):
    """The honest two pull the weights to 1, and the faulty one pushes them elsewhere."""
    server = lab.server(
        layered, "--rounds", 20, "--min-clients", 3, settings={"schedule.buffer": 3}
    )

    def honest(task, model):
        adding(0.9 * (1 - model.early[0].item()), 100)(task, model)

    server.client("faulty", layered, adding(change / 10, examples))
    server.client("a", layered, honest)
    assert server.client("b", layered, honest).result()["early"].mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("change", [1e3, 1e12])
def test_a_faulty_client_that_comes_first_cannot_wreck_it_either(lab, change):
    server = lab.server(layered, "--rounds", 3)
    server.client("faulty", layered, adding(change))
    wait_for(
        lambda: (
            (server.address and "very large first" in server.status()["awaiting"])
            or "refused" in server.log
        )
    )
    for name in "ab":
        server.client(name, layered, adding(0.01))
    assert server.wait() == 0
    assert 0 < server.exported()["late"].max() < 0.05


def test_a_newcomer_counts_in_full_after_the_others_have_converged(lab):
    server = lab.server(three, "--min-clients", 2, settings={"schedule.buffer": 2})
    for name in "ab":
        server.client(name, three, lambda task, model: adding(0.1**task.round)(task, model))
    wait_for(lambda: server.status()["round"] > 10)
    server.client("new", three, adding(0.2))
    first, *_ = wait_for(
        lambda: [s for r in server.rounds() for s in r["shares"] if s["client"] == "new"]
    )
    assert first["weight"] > 0.3 and not first["shrink"]


def test_a_client_with_a_hundred_times_the_data_counts_in_full(lab):
    server = lab.server(three, "--rounds", 1, "--min-clients", 3, settings={"schedule.buffer": 3})
    server.client("a", three, adding(1, examples=1000))
    server.client("b", three, adding(1, examples=1000))
    final = server.client("large", three, adding(100, examples=100_000)).result()
    assert final["w"][0] == pytest.approx(1 + (1 + 1 + 10_000) / 102)

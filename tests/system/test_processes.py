"""Clients and servers that come, go, freeze and get in each other's way."""

import resource
import signal
import socket
import time

import grpc
import pytest
import torch

from tests.harness import wait_for
from tests.models import adding, layered, three
from tests.raw_client import RawClient
from trisafed.client import Client, TrisaFedError
from trisafed.common.proto import federation_pb2 as pb


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def held_until(release, by=1):
    """Work that says when it has begun, and then lasts until a file appears."""

    def work(task, model):
        print("training")
        wait_for(release.exists)
        adding(by)(task, model)

    return work


def test_a_client_that_starts_first_says_so_and_joins(lab):
    address = free_address()

    def job():
        model = three()
        for task in Client(address, model, insecure=True, name="early"):
            adding(1)(task, model)
        return model.w.tolist()

    client = lab.spawn(job)
    client.wait_for_log(f"cannot reach the server at {address}")
    lab.server(three, "--rounds", 1, "--listen", address)
    assert client.result() == [2, 3, 4]
    assert f"got through to the server at {address}" in client.log


def test_a_client_gives_up_in_the_end(lab):
    flags = ("--insecure", "--server", free_address(), "--name", "a", "--give-up-after", 0.5)
    client = lab.run("client", "--model", "cnn", "--data", "sample", *flags)
    assert "gave up after 0.5 s: cannot reach the server" in client.error()


@pytest.mark.parametrize("preset", ["fedavg", "trisafed"])
@pytest.mark.parametrize("fate", ["kill", "freeze"])
def test_a_client_that_dies_in_its_task_stalls_nothing(lab, preset, fate):
    settings = {"limits.silence_seconds": 3, "schedule.concurrency": 1}
    server = lab.server(three, "--preset", preset, "--rounds", 2, settings=settings)
    victim = server.client("victim", three, held_until(lab.folder / "never"))
    wait_for(lambda: victim.out)
    survivor = server.client("survivor", three, adding(1))
    server.wait_for_log("survivor joined")
    getattr(victim, fate)()
    survivor.result()
    assert server.wait() == 0
    assert [share["client"] for r in server.rounds() for share in r["shares"]] == ["survivor"] * 2


def test_training_that_outlasts_many_keepalives_is_not_taken_for_death(lab):
    server = lab.server(three, "--rounds", 1, settings={"limits.silence_seconds": 3})

    def work(task, model):
        until = time.monotonic() + 7
        while time.monotonic() < until:
            sum(range(10**7))  # holds the interpreter's lock
        adding(1)(task, model)

    assert server.client("slow", three, work).result()["w"].tolist() == [2, 3, 4]
    assert server.log.count("slow joined") == 1


def test_nobody_waits_for_a_slow_client_and_its_work_counts(lab):
    server, release = lab.server(three, "--min-clients", 2), lab.folder / "release"
    server.client("slow", three, held_until(release))
    server.client("fast", three, lambda task, model: adding(1e-5 * (task.round < 3))(task, model))
    wait_for(lambda: server.status()["round"] >= 100)
    release.touch()
    (late, *_) = wait_for(
        lambda: [s for r in server.rounds() for s in r["shares"] if s["client"] == "slow"]
    )
    assert late["staleness"] >= 100
    assert wait_for(lambda: server.exported()["w"][0] > 1.005)


def test_the_server_hands_over_the_final_model_without_waiting_for_a_long_task(lab):
    server, release = lab.server(three, "--rounds", 3, "--min-clients", 2), lab.folder / "release"
    first, later = adding(1), held_until(release, by=100)
    slow = server.client(
        "slow", three, lambda task, m: (later if task.round > 1 else first)(task, m)
    )
    final = server.client("fast", three, adding(1)).result()
    assert server.wait() == 0
    release.touch()
    assert torch.equal(slow.result()["w"], final["w"])


def test_the_server_outlasts_its_run_while_a_client_says_that_it_is_downloading(lab):
    server = lab.server(three, "--rounds", 1, settings={"evaluation.wait_seconds": 0.01})
    client = RawClient(server.address, "a", three())
    task = client.task()
    client.send(probe=pb.Probe())
    client.send(report=pb.Report(examples=7))
    server.wait_for_client("a", examples=7)  # so the heartbeat before it has been heard
    client.push(client.chunks(task))

    assert client.receive().finish.round == 1
    wait_for(lambda: server.status()["awaiting"] == "")  # its last word as it closes the run
    for _ in range(20):  # a server that did not wait would be gone before the last
        assert client.pull(exact_round=1)[0].version == 1
    client.close()
    assert server.wait() == 0


def test_keep_serving_waits_for_clients_that_were_away(lab):
    server = lab.server(three, "--rounds", 1, "--keep-serving")
    server.client("a", three, adding(1)).result()
    assert server.client("late", three, adding(100)).result()["w"].tolist() == [2, 3, 4]
    assert server.is_alive


def test_when_everyone_skips_the_server_asks_ever_less_often(lab):
    server = lab.server(three, "--preset", "fedavg", "--rounds", 1)
    times = []
    for task in Client(model=three(), **server.access("a")):
        times.append(time.monotonic())
        task.skip() if len(times) < 4 else task.submit(examples=1)
    assert times[3] - times[0] >= 0.25 + 0.5 + 1


def test_leaving_the_loop_gives_the_task_back(lab):
    server = lab.server(
        three, "--preset", "fedavg", "--rounds", 1, settings={"schedule.concurrency": 1}
    )
    client = Client(model=three(), **server.access("a"))
    for _ in client:
        break
    with pytest.raises(
        TrisaFedError, match=r"without task.submit\(examples=...\) or task.skip\(\)"
    ):
        for _ in client:
            pass
    assert server.client("b", three, adding(1)).result()["w"].tolist() == [2, 3, 4]


def test_the_pulled_weights_are_restored_after_a_skip(lab):
    server, model, seen = lab.server(three, "--rounds", 1), three(), []
    for task in Client(model=model, **server.access("a")):
        seen.append(model.w.tolist())
        model.w.data += 5
        task.skip() if len(seen) == 1 else task.submit(examples=1)
    assert seen == [[1, 2, 3], [1, 2, 3]]


def test_log_and_status_say_what_is_awaited(lab):
    server = lab.server(
        three, "--preset", "fedavg", "--min-clients", 2, settings={"schedule.quorum": 2}
    )
    server.client("a", three, adding(1))
    server.wait_for_log("waiting for clients with data: 1 of the 2 needed to start")
    leaver = RawClient(server.address, "b", three())
    leaver.task()
    wait_for(lambda: server.status()["awaiting"] == "updates from b")
    leaver.close()
    wait_for(lambda: server.status()["awaiting"] == "a quorum: 1 of 2 clients have sent an update")
    status = lab.run("status", "--state", server.state)
    assert status.wait() == 0
    assert "running, waiting for a quorum" in status.out


def test_the_timer_closes_a_round_with_what_it_has(lab):
    settings = {"schedule.round_seconds": 0.3}
    server = lab.server(
        three, "--preset", "fedavg", "--rounds", 1, "--min-clients", 2, settings=settings
    )
    silent = RawClient(server.address, "silent", three())
    assert server.client("a", three, adding(1)).result()["w"].tolist() == [2, 3, 4]
    assert server.rounds()[0]["cause"] == "timer"
    silent.close()


def test_a_second_process_with_a_name_in_use_is_told_and_the_first_stays(lab):
    server, release = lab.server(three, "--rounds", 1), lab.folder / "release"
    first = server.client("twin", three, held_until(release))
    wait_for(lambda: first.out)
    with pytest.raises(TrisaFedError, match="another live process is connected as 'twin'"):
        next(iter(Client(model=three(), **server.access("twin"))))
    release.touch()
    assert first.result()["w"].tolist() == [2, 3, 4]


def test_a_restarted_client_takes_over_from_its_frozen_self(lab):
    server = lab.server(three, "--preset", "fedavg", "--rounds", 1)
    before = server.client("a", three, held_until(lab.folder / "never"))
    wait_for(lambda: before.out)
    before.freeze()
    assert server.client("a", three, adding(1)).result()["w"].tolist() == [2, 3, 4]
    assert list(server.final_clients()) == ["a"]


def test_a_second_server_fails_at_once(lab):
    first = lab.server(three)
    same_port = lab.server(three, "--listen", first.address, state="other")
    assert f"cannot listen on {first.address}" in same_port.error()
    assert "another server is using the state folder" in lab.server(three).error()


def test_a_proxy_in_the_environment_does_not_catch_loopback(lab, monkeypatch):
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, f"http://{free_address()}")
    server = lab.server(three, "--rounds", 1)
    assert server.client("a", three, adding(1), give_up_after=5).result()["w"].tolist() == [2, 3, 4]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_client_and_server_cleanly(lab, number):
    server = lab.server("cnn", settings={"train.epochs": 1000})
    flags = ("--insecure", "--server", server.address, "--name", "a")
    client = lab.run("client", "--model", "cnn", "--data", "sample", *flags)
    server.wait_for_client("a", state="training")
    for process in (client, server):
        process.signal(number)
        assert process.wait(20) in (0, 130)
        assert "Traceback" not in process.log
    assert not server.status()["running"]


@pytest.mark.parametrize("name", ["../up", "<script>", "a\nb", "\x1b[2J", "x" * 65, ""])
def test_a_name_that_is_not_plain_is_refused(lab, name):
    server = lab.server(three)
    with pytest.raises(grpc.RpcError, match="not a valid client name"):
        RawClient(server.address, name, three())


def test_limits_on_clients_rate_and_message_size(lab):
    settings = {"limits.connections": 1, "limits.requests_per_second": 5}
    server = lab.server(three, settings=settings)
    client = RawClient(server.address, "a", three())
    task = client.task()
    with pytest.raises(grpc.RpcError, match="at its limit of 1 clients"):
        RawClient(server.address, "b", three())
    with pytest.raises(grpc.RpcError, match="larger than max"):
        client.push([client.chunks(task)[0], pb.UpdateChunk(pieces=[bytes(5 * 2**20)])])
    with pytest.raises(grpc.RpcError, match="over the limit of 5 requests a second"):
        for _ in range(1000):
            client.pull()


def test_a_full_disk_gives_no_receipt_and_the_run_goes_on_after(lab):
    server = lab.server(layered, "--preset", "fedavg", "--rounds", 1)
    assert server.address
    unlimited = resource.prlimit(server.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (500_000, unlimited[1]))
    client = server.client("a", layered, adding(1))
    client.wait_for_log("the server cannot write to its disk")
    assert server.status()["round"] == 0
    assert not server.exported()["late"].any()
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, unlimited)
    assert client.result()["late"].unique().tolist() == [1]

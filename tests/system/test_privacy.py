"""Private runs. A round of an hour ends when the test stops the run, so nothing is a race."""

import json
import shutil

import numpy as np
import pytest
import torch

from tests.harness import wait_for
from tests.models import holding, shift, three
from tests.raw_client import RawClient
from trisafed.common.proto import federation_pb2 as pb
from trisafed.server.steering import give_order

VALUES = 400_000  # two pieces


def wide():
    model = holding(few=torch.zeros(10, 10), many=torch.zeros(VALUES - 100))
    model.register_buffer("seen", torch.zeros(2))
    return model


def private(**privacy):
    plain = {"optimizer.name": "fedavg", "averaging.decay": 0, "wire.download": "lossless"}
    usual = {"epsilon": 1000, "clients": 4}
    given = {f"privacy.{key}": value for key, value in (usual | privacy).items()}
    return plain | given | {"schedule.round_seconds": 3600}


def trained(weights):
    return torch.cat([weights["few"].flatten(), weights["many"]]).double().numpy()


def test_updates_are_clipped_summed_and_noised_and_tell_nothing_else(lab):
    server = lab.server(wide, settings=private(clip=200, noise=0.05) | {"wire.upload": "lossless"})

    def work(task, model):
        shift(model, 100)
        model.seen += 7
        print(task.submit(examples=10**13, metrics={"loss": 0.5}))  # refused, if it were sent

    def no_work(task, model):
        raise AssertionError("a client without data is never handed a task")

    real = server.client("large", wide, work, labels=lambda: [0, 1, 1], evaluate=lambda _: 1 / 0)
    empty = server.client("empty", wide, no_work, labels=list)
    small = RawClient(server.address, "small", wide())
    claims = {"examples": 10**6, "entropy": 1, "labels": 2, "metrics": {"loss": 1}}
    small.push(small.chunks(small.task(), 0.25, report=pb.Report(examples=9, sre=2), **claims))
    small.send(report=pb.Report(examples=9, sre=2))
    wait_for(lambda: real.out == "True\n")
    server.wait_for_client("empty", state="idle")
    give_order(server.state, "stop")
    small.send(score=pb.Score(round=1, examples=5, metrics={"loss": 1}))
    weights = real.result()
    empty.result()
    small.close()
    server.result()

    # 100 is clipped to 200/√400,000 = 0.316228, and 0.25 is within the clip. Both are divided by
    # 4, as is the noise of 0.05 · 200. The bounds are six standard errors.
    values = trained(weights)
    assert values.mean() == pytest.approx((0.316228 + 0.25) / 4, abs=0.024)
    noise = (values - values.mean()) / 2.5
    assert noise.std() == pytest.approx(1, abs=0.007)
    assert (abs(noise) > 2).mean() == pytest.approx(0.0455, abs=0.002)
    assert noise[:100].std() == pytest.approx(1, abs=0.45)
    spectrum = abs(np.fft.rfft(noise, 2 * VALUES)) ** 2
    assert abs(np.fft.irfft(spectrum)[1:VALUES]).max() < 0.012 * VALUES  # no stretch repeats
    assert weights["seen"].tolist() == [0, 0]

    (closed,), status = server.rounds(), server.status()
    large, within = closed["shares"]
    assert large["shrink"]["deep"] == pytest.approx(0.00316228, rel=0.002)
    assert large["shrink"]["deep"] < 0.00316228 and not within["shrink"]
    assert [(s["examples"], s["weight"]) for s in closed["shares"]] == [(1, 0.25)] * 2
    assert (closed["metrics"], closed["noise_key"], status["metrics"]) == ({}, "", {})
    assert {(c["examples"], c["sre"]) for c in status["clients"]} == {(None, None), (1, None)}


def test_noise_is_new_in_each_run_and_round_but_the_same_in_a_replay(lab):
    first = lab.server(wide, settings=private(noise=4) | {"selection.seed": 7})
    client = RawClient(first.address, "a", wide())
    client.task()
    first.kill()
    shutil.copytree(first.state, lab.folder / "twin")
    twin = lab.server(wide, settings=private(noise=4) | {"selection.seed": 7}, state="twin")

    def one_more_round(server):
        client = RawClient(server.address, "a", wide())
        client.task()
        give_order(server.state, "stop")
        _, pieces = client.pull(exact_round=client.receive().finish.round)
        server.kill()
        return np.frombuffer(b"".join(pieces), "<f4"), trained(server.exported())

    _, other = one_more_round(twin)
    models = [np.zeros(VALUES)]
    for _ in range(3):
        first = first.restart()
        live, exported = one_more_round(first)
        models.append(exported)
    # Round 3 is in the journal alone. Only the tensors hold noise, and not the gaps between them.
    assert not any(first.state.glob("models/snapshot-3-*"))
    assert np.array_equal(np.sort(live[live != 0]), np.sort(exported[exported != 0]))
    covariance = np.cov([other, *np.diff(models, axis=0)])
    assert covariance == pytest.approx(np.eye(4), abs=0.015)


def test_the_budget_ends_the_run_whatever_restarts_and_roll_backs_there_are(lab):
    settings = private(epsilon=2, rounds=4) | {"schedule.round_seconds": 0.5}
    server = lab.server(three, settings=settings)
    visitor = RawClient(server.address, "a", three())
    visitor.task()
    visitor.close()
    server.wait_for_log("a left")
    server.wait_for_log("round 1:")
    give_order(server.state, "rollback", 0)
    server = server.restart()
    assert server.address
    assert server.status()["epsilon"] == server.rounds()[-2]["epsilon"]

    server.client("b", three, lambda task, _: task.skip()).result()
    server.result()
    epsilons = [closed["epsilon"] for closed in server.rounds() if closed["noise"]]
    assert epsilons == pytest.approx([0.929, 1.361, 1.703, 2], abs=0.01)
    assert epsilons[-1] <= 2
    assert server.status()["ended"] == "the privacy budget is spent: ε=2 of 2"
    server.restart("--rounds", 100).result()
    assert server.status()["round"] == 5
    more = lab.server(three, settings=settings | {"privacy.epsilon": 3})
    assert "privacy.epsilon was 2.0 and is now 3.0" in more.error()
    assert "privacy.epsilon was 2.0 and is now None" in lab.server(three).error()


def test_sites_have_no_say_in_classes_or_columns(lab):
    assert "--eval-data" in lab.server("table", settings=private()).error()


def test_the_demo(lab):
    settings = private(epsilon=8, clients=2, rounds=2) | {
        "schedule.round_seconds": 0.5,
    }
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    demo = lab.run("demo", "--clients", 2, "--json", *flags)
    demo.result()
    summary = json.loads(demo.out)
    assert summary["rounds"] == 2
    assert "ε 8 of 8 spent" in demo.log

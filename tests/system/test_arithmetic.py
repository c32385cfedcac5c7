"""Rounds through real processes, against values worked out on paper."""

import numpy as np
import pytest
import torch

from tests.harness import wait_for
from tests.models import adding, layered, shift, three
from tests.raw_client import RawClient
from trisafed.server.steering import give_order


def test_fedavg_is_the_mean_weighted_by_examples(lab):
    server = lab.server(three, "--preset", "fedavg", "--rounds", 1, "--min-clients", 3)
    clients = [
        server.client("a", three, adding([8, 0, -8], examples=10)),
        server.client("b", three, adding([0, 8, 8], examples=30)),
        server.client("c", three, adding([2, 2, 2], examples=40)),
    ]
    # [1, 2, 3] + (10·[8, 0, −8] + 30·[0, 8, 8] + 40·[2, 2, 2]) / 80
    for client in clients:
        assert client.result()["w"].tolist() == [3, 6, 6]
    assert server.wait() == 0
    assert server.exported()["w"].tolist() == [3, 6, 6]
    assert server.status()["round"] == 1


# The mean change in each round. It shrinks and grows, so that Yogi's sign takes both values.
CHANGES = np.array([[1.0, -0.5, 0.002], [0.01, 0.25, 0.004], [-2.0, 0.001, 0.0]])


def by_the_formulas(name, reddi):
    w, m = np.array([1.0, 2.0, 3.0]), 0
    v, beta2 = (1e-6, 0.99) if reddi else (0, 0.999)
    for t, g in enumerate(-CHANGES, start=1):
        m = 0.9 * m + 0.1 * g
        v = {
            "fedadagrad": v + g**2,
            "fedadam": beta2 * v + (1 - beta2) * g**2,
            "fedyogi": v - (1 - beta2) * g**2 * np.sign(v - g**2),
        }[name]
        m_hat = m if reddi else m / (1 - 0.9**t)
        v_hat = v if reddi or name == "fedadagrad" else v / (1 - beta2**t)
        w = w - 0.01 * m_hat / (np.sqrt(v_hat) + 1e-3)
    return w


@pytest.mark.parametrize("form", ["corrected", "reddi"])
@pytest.mark.parametrize("preset", ["fedadam", "fedyogi", "fedadagrad"])
def test_three_rounds_of_fedopt_match_the_formulas(lab, preset, form):
    flags = ("--preset", preset, "--rounds", 3, "--min-clients", 2)
    server = lab.server(three, *flags, settings={"optimizer.form": form} if form == "reddi" else {})

    def work(factor, examples):
        return lambda task, model: adding(factor * CHANGES[task.round - 1], examples)(task, model)

    server.client("a", three, work(2.5, examples=1))
    final = server.client("b", three, work(0.5, examples=3)).result()
    assert final["w"].tolist() == pytest.approx(by_the_formulas(preset, form == "reddi"), abs=2e-6)


def test_each_constant_of_fedadam_can_be_set(lab):
    constants = {"form": "reddi", "lr": 2, "beta1": 0.5, "beta2": 0.36, "tau": 5}
    settings = {f"optimizer.{name}": value for name, value in constants.items()}
    server = lab.server(three, "--preset", "fedadam", "--rounds", 1, settings=settings)
    final = server.client("a", three, adding([5, 0, -9])).result()
    # m = 0.5·change, and v = 0.36·5² + 0.64·change², which is 5² and 7.8².
    assert final["w"].tolist() == pytest.approx([1 + 5 / (5 + 5), 2, 3 - 9 / (7.8 + 5)])


def test_a_torch_optimizer_steps_the_server_and_survives_a_restart(lab):
    settings = {
        "optimizer.name": "torch.optim:SGD",
        "optimizer.lr": 0.5,
        "optimizer.options.momentum": 0.5,
    }
    server = lab.server(three, "--preset", "fedavg", "--rounds", 2, settings=settings)
    assert server.client("a", three, adding(4)).result()["w"].tolist() == [6, 7, 8]  # +2, +3
    assert server.wait() == 0
    server = server.restart("--rounds", 3)
    assert server.client("a", three, adding(4)).result()["w"].tolist() == [9.5, 10.5, 11.5]


def test_the_averaged_model_is_deployed_while_clients_train_on_the_raw_one(lab):
    settings = {"averaging.decay": 0.125, "optimizer.momentum": 0}
    server = lab.server(three, "--rounds", 3, settings=settings)
    seen = lab.folder / "seen"

    def work(task, model):
        with seen.open("a") as file:
            print(model.w[0].item(), file=file)
        adding(11)(task, model)

    final = server.client("a", three, work).result()
    assert seen.read_text().split() == ["1.0", "12.0", "23.0"]
    # The decay is 0, then 1/11, then 1/8: 12, then 23 − 11/11, then 34 − 12/8.
    assert final["w"][0] == pytest.approx(32.5)
    assert torch.equal(server.exported()["w"], final["w"])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        # Round 2 has a fresh change of 4 and one of 10 that is a round late, at half the weight.
        ({}, 3 + (4 + 10 / 2) / 1.5),
        ({"weighting.damping": "always"}, 3 + (4 + 10 / 2) / 2),
        ({"weighting.average": "parameters"}, (4 + 10 / 2) / 1.5),
    ],
)
def test_a_late_update_counts_by_its_freshness(lab, settings, expected):
    settings = settings | {
        "schedule.synchronous": False,
        "schedule.buffer": 2,
        "weighting.freshness": "exponential",
        "weighting.alpha": 0.5,
    }
    server = lab.server(layered, "--preset", "fedavg", "--min-clients", 3, settings=settings)
    a, b, slow = (RawClient(server.address, name, layered()) for name in "abc")
    late = slow.task()
    assert [client.push(client.chunks(client.task(), 3)) for client in (a, b)] == [1, 1]
    assert a.push(a.chunks(a.task(), 4)) == 2
    assert slow.push(slow.chunks(late, 10)) == 2
    wait_for(lambda: server.status()["round"] == 2)
    assert server.exported()["late"].unique().tolist() == pytest.approx([expected])


@pytest.mark.parametrize(("missing", "step"), [("a", 3), ("ab", 2)])
def test_a_round_that_the_end_cuts_short_takes_a_shorter_step(lab, missing, step):
    server = lab.server(three, "--rounds", 1, "--min-clients", len(missing) + 1)
    silent = [RawClient(server.address, name, three()) for name in missing]
    quick = server.client("c", three, adding(6))
    server.wait_for_client("c", updates=1)
    give_order(server.state, "stop")
    assert quick.result()["w"][0] == 1 + step
    assert f"damped to {step / 6:.0%}" in server.log
    for client in silent:
        client.close()


def test_entropy_weighs_updates(lab):
    settings = {"weighting.information": "entropy"}
    server = lab.server(
        three, "--preset", "fedavg", "--rounds", 1, "--min-clients", 3, settings=settings
    )
    server.client("four", three, adding(7), labels=lambda: [0, 1, 2, 3])  # 2 bits
    server.client("two", three, adding(0), labels=lambda: ["cat", "dog"])  # 1 bit
    one = server.client("one", three, adding(-7), labels=lambda: [5, 5])  # the floor, 0.5
    assert one.result()["w"].tolist() == pytest.approx([4, 5, 6])  # + (14 + 0 − 3.5) / 3.5


def test_a_shallow_round_moves_only_shallow_bytes(lab):
    settings = {"layers.phase": 4, "layers.full": 1, "layers.warmup": 0}
    server = lab.server(layered, "--preset", "fedavg", "--rounds", 5, settings=settings)
    final = server.client("a", layered, adding(1)).result()
    rounds = server.rounds()
    up, down = (np.diff([0, *(r[key] for r in rounds)]) for key in ("bytes_up", "bytes_down"))
    shallow, everything = 4 * 1024, 4 * 401_024
    # The deep layer goes up in round 4 alone. It comes down first, and then after round 4.
    assert up == pytest.approx([shallow, shallow, shallow, everything, shallow], abs=100)
    assert down == pytest.approx([everything, shallow, shallow, shallow, everything], abs=100)
    assert final["early"].unique().tolist() == [5]
    assert final["late"].unique().tolist() == [1]  # the other rounds' changes were dropped


def test_each_layer_is_averaged_over_the_updates_that_carry_it(lab):
    settings = {
        "schedule.synchronous": False,
        "schedule.buffer": 2,
        "layers.phase": 2,
        "layers.warmup": 0,
    }
    server = lab.server(layered, "--preset", "fedavg", "--min-clients", 3, settings=settings)
    a, b, slow = (RawClient(server.address, name, layered()) for name in "abc")
    shallow = slow.task()
    for client in (a, b):
        client.push(client.chunks(client.task(), 0))
    a.push(a.chunks(a.task(), 4))
    slow.push(slow.chunks(shallow, 10))
    wait_for(lambda: server.status()["round"] == 2)
    model = server.exported()
    assert (model["early"].unique().tolist(), model["late"].unique().tolist()) == ([7], [4])


@pytest.mark.parametrize(("upload", "bytes_per_block"), [("int8", 132), ("int4", 68)])
def test_rounded_uploads_are_small_and_right_on_average(lab, upload, bytes_per_block):
    server = lab.server(layered, "--rounds", 1, settings={"wire.upload": upload})
    change = torch.linspace(0, 1, 400_000).flip(0) * torch.tensor([1, 0.3]).repeat(200_000)

    def work(task, model):
        model.late.data += change
        task.submit(examples=1)

    final = server.client("a", layered, work).result()
    assert server.rounds()[0]["shares"][0]["bytes"] == 401_024 // 128 * bytes_per_block
    assert (final["late"] - change).abs().max() <= 1 / 7
    assert (final["late"] - change).mean().abs() < 2e-4
    assert not final["early"].any()


@pytest.mark.parametrize("download", ["float", "int8"])
def test_rounded_downloads_carry_steps_far_smaller_than_the_weights(lab, download):
    settings = {"optimizer.momentum": 0, "wire.download": download}
    server = lab.server(pretrained, "--rounds", 6, settings=settings)
    errors = lab.folder / "errors"

    def work(task, model):
        expected = pretrained().weight + (task.round - 1) * 2e-5
        with errors.open("a") as file:
            print((model.weight - expected).abs().max().item(), file=file)
        shift(model, 2e-5)
        task.submit(examples=1)

    server.client("a", pretrained, work).result()
    # Rounding the weights themselves to 8 bits would be off by 5e-4.
    assert max(map(float, errors.read_text().split())) < 1e-5


def pretrained():
    torch.manual_seed(0)
    return torch.nn.Linear(256, 256, bias=False)


def test_fedprox_adds_its_term_and_is_never_left_out_silently(lab):
    server = lab.server(three, "--preset", "fedprox", "--rounds", 1)
    forgetful = server.client("forgetful", three, adding(1))
    assert forgetful.wait() == 1
    assert "add task.proximal() to the loss" in forgetful.log

    def work(task, model):
        shift(model, [1, 2, 2])
        task.submit(examples=1, metrics={"term": task.proximal()})

    server.client("careful", three, work).result()
    assert server.status()["training_metrics"]["term"] == pytest.approx(0.01 / 2 * 9)

"""What the default promises on any fleet, through real processes and with either kind of loop.

test_rounding.py has the third promise, that rounding leaves no lasting error.
"""

import signal
import time
from functools import partial
from statistics import median

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from tests.harness import wait_for
from tests.models import adding, holding, layered, three
from trisafed.cli.status import render_status
from trisafed.client import Client
from trisafed.server.observing.status import read_status
from trisafed.server.steering import give_order

either_loop = pytest.mark.parametrize("is_cut", [False, True], ids=["plain", "cut"])


def training(inputs, targets, is_cut, *, lr, batch=32, pause=0, loss=functional.mse_loss):
    """Work for `Server.client`. Each step takes `pause` seconds more."""
    loader = list(zip(inputs.split(batch), targets.split(batch), strict=True))

    def work(task, model):
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        for x, y in task.batches(loader) if is_cut else loader:
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
            time.sleep(pause)
        task.submit(examples=len(inputs))

    return work


def limit(is_cut, rounds, epochs):
    """Tasks are cut only in a run that does not count its rounds."""
    return ("--epochs", epochs) if is_cut else ("--rounds", rounds)


def line():
    torch.manual_seed(0)
    return nn.Linear(8, 1, bias=False)


def rows(count, weights):
    inputs = torch.randn(count, 8)
    return inputs, inputs @ weights


def distance_from_pooled(final, sites):
    inputs, targets = map(torch.cat, zip(*sites, strict=True))
    return (final["weight"].T - torch.linalg.lstsq(inputs, targets).solution).norm()


# 1. It aims at the pooled data.


@either_loop
@pytest.mark.parametrize(("large", "scale"), [(20_000, 1), (2000, 1000)])
def test_a_large_site_outweighs_small_quick_ones(lab, is_cut, large, scale):
    torch.manual_seed(1)
    law = scale * torch.randn(8, 1)
    sites = [rows(large, law), *(rows(20, law + scale * torch.randn(8, 1)) for _ in range(4))]
    server = lab.server(line, *limit(is_cut, 30, 15), "--min-clients", 5)
    for number, site in enumerate(sites):
        work = training(*site, is_cut, lr=0.02, batch=large // 40, pause=0.001)
        client = server.client(f"site-{number}", line, work)
    # The small sites' laws are each about 2.8 away.
    assert distance_from_pooled(client.result(), sites) < 0.15 * scale


@either_loop
@pytest.mark.parametrize("lr", [0.01, 0.3], ids=["short steps", "steps that get there"])
def test_speed_does_not_decide_whose_data_counts(lab, is_cut, lr):
    """Equal sites want 0, 1 and 5. The last takes ten times as long over a step."""
    server = lab.server(scalar, *limit(is_cut, 40, 60), "--min-clients", 3)
    for goal, pause in ((0, 0.001), (1, 0.001), (5, 0.01)):
        site = torch.ones(16, 1), torch.full((16, 1), float(goal))
        work = training(*site, is_cut, lr=lr, batch=1, pause=pause)
        client = server.client(f"wants-{goal}", scalar, work)
    assert client.result()["weight"].item() == pytest.approx(2, abs=0.25)


def scalar():
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, -3)
    return model


def pulling(to, examples=100, by=0.9):
    return lambda task, m: adding(by * (to - next(m.parameters()).data.mean()), examples)(task, m)


@pytest.mark.parametrize("flags", [("--rounds", 30), ("--epochs", 30)])
def test_a_run_waits_for_a_site_that_has_not_been_heard(lab, flags):
    server, release = lab.server(layered, *flags, "--min-clients", 4), lab.folder / "release"

    def long_task(task, model):
        wait_for(release.exists)
        pulling(2, examples=100_000)(task, model)

    large = server.client("large", layered, long_task)
    for name in "abc":
        server.client(name, layered, pulling(1, examples=20))
    server.wait_for_log("waiting for a first update from large")
    status = server.status()
    # Under load a small site may miss a round, so 15 epochs can take more than 15 rounds.
    updates = sum(len(closed["shares"]) for closed in server.rounds())
    assert status["round"] == 15 if "--rounds" in flags else 43 <= updates <= 45
    assert "large" in status["awaiting"]
    release.touch()
    assert large.result()["early"].mean() == pytest.approx(2, abs=0.1)


def test_every_site_is_heard_although_few_train_at_once(lab):
    server = lab.server(
        three, "--rounds", 2, "--min-clients", 7, settings={"schedule.concurrency": 2}
    )
    for name in "abcdefg":
        server.client(name, three, adding(1))
    assert all(client["updates"] for client in server.final_clients().values())


def guesser():
    return nn.Linear(1, 3)


def test_a_class_that_one_site_holds_is_as_likely_as_in_the_pooled_data(lab):
    server = lab.server(guesser, "--epochs", 20, "--min-clients", 4)
    for name, classes in zip("abcd", (2, 2, 2, 3), strict=True):
        data = TensorDataset(torch.zeros(300, 1), torch.arange(300) % classes)
        access = server.access(name)
        lab.spawn(lambda data=data, access=access: Client(model=guesser(), **access).fit(data))
    assert server.wait() == 0
    assert server.exported()["bias"].softmax(0)[2] == pytest.approx(1 / 12, abs=0.03)


def test_a_site_that_time_left_out_is_named_in_the_last_words(lab):
    server = lab.server(three, "--min-clients", 2)
    state = server.state
    server.client("quick", three, adding(1))
    slow = server.client(
        "slow", three, lambda task, _: (wait_for(lambda: read_status(state)["ended"]), task.skip())
    )
    server.wait_for_log("round 3:")
    give_order(state, "stop")
    assert (server.wait(), slow.wait()) == (0, 0)
    for words in (server.log, render_status(server.status())):
        assert "The model holds nothing from slow" in words
    assert "before any update of this client had counted" in slow.log


# 2. No honest site is muted.


def clusters(count, classes):
    centres = 2 * torch.randn(10, 20, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(count) % classes
    return centres[labels] + torch.randn(count, 20), labels


def pretrained(width):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, width), nn.ReLU(), nn.Linear(width, 10))
    optimizer, (inputs, labels) = torch.optim.SGD(model.parameters(), lr=0.5), clusters(800, 8)
    for _ in range(300):
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model


def narrow():
    return pretrained(16)


def wide():
    return pretrained(128)


@either_loop
@pytest.mark.parametrize("build", [narrow, wide])
def test_a_site_with_new_classes_teaches_them_to_a_pretrained_model(lab, is_cut, build):
    server = lab.server(build, *limit(is_cut, 60, 60), "--min-clients", 3)
    for name, classes in (("a", 8), ("b", 8), ("new", 10)):
        site = clusters(320, classes)
        work = training(*site, is_cut, lr=0.05, loss=functional.cross_entropy)
        client = server.client(name, build, work)
    model, (inputs, labels) = build(), clusters(2000, 10)
    assert not (model(inputs).argmax(1) >= 8).any()
    model.load_state_dict(client.result())
    is_right = (model(inputs).argmax(1) == labels).float()
    assert min(is_right[labels == label].mean() for label in range(10)) > 0.95


@either_loop
@pytest.mark.parametrize(("goal", "others"), [(30, 3), (-25, 5)])
def test_a_site_whose_goal_is_far_from_the_others_has_its_full_say(lab, is_cut, goal, others):
    """Its first update is 8 or 6 times as large as theirs."""
    server = lab.server(scalar, *limit(is_cut, 40, 40), "--min-clients", others + 1)
    for number, own in enumerate([1] * others + [goal]):
        work = training(torch.ones(8, 1), torch.full((8, 1), float(own)), is_cut, lr=0.03, batch=1)
        client = server.client(f"site-{number}", scalar, work)
    pooled = (others + goal) / (others + 1)
    assert client.result()["weight"].item() == pytest.approx(pooled, rel=0.15)


# 4. A weight that no client changes stays bit-identical.


def square(side):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(side, side, bias=False) for _ in range(2)))


def small_square():
    return square(6)


def large_square():
    return square(300)


@either_loop
@pytest.mark.parametrize("build", [small_square, large_square])
def test_masked_weights_stay_as_they_were(lab, is_cut, build):
    def masked():
        model = build()
        for layer in model:
            layer.weight.register_hook(torch.tril)
        return model

    first, server = build().state_dict(), lab.server(build, *limit(is_cut, 8, 8))
    side = len(first["0.weight"])
    for name in "ab":
        site = torch.randn(96, side), torch.randn(96, side)
        client = server.client(name, masked, training(*site, is_cut, lr=0.1))
    for name, weight in client.result().items():
        assert torch.equal(weight.triu(1), first[name].triu(1))
        assert (weight != first[name]).sum() > 0.9 * side * (side + 1) / 2


# 5. One faulty client cannot wreck the model.


def zeros():
    return holding(w=torch.zeros(300))


def twos():
    return holding(w=torch.full((300,), 2.0))


def in_steps(work, is_cut, task, model):
    for _ in task.batches(range(3)) if is_cut else ():
        pass
    work(task, model)


@pytest.mark.parametrize(
    ("push", "claim", "honest", "build", "is_cut"),
    [
        (1e6, 10**6, 4, zeros, False),
        (1e6, 10**6, 4, twos, True),
        (1e3, 10**4, 4, zeros, True),
        (100, 1000, 4, twos, False),
        (10, 100, 2, zeros, False),
        (10, 100, 4, twos, True),
        (10, 10**4, 2, zeros, True),
        (-1, 10**6, 4, zeros, False),
    ],
)
def test_a_faulty_site_moves_the_model_little_and_is_named(lab, push, claim, honest, build, is_cut):
    server = lab.server(build, "--min-clients", honest + 1)
    faulty = server.client("faulty", build, partial(in_steps, adding(push, claim), is_cut))
    for number in range(honest):
        server.client(f"honest-{number}", build, partial(in_steps, pulling(1), is_cut))
    server.wait_for_log("round 120:")
    give_order(server.state, "stop")
    assert faulty.result()["w"].tolist() == pytest.approx([1] * 300, abs=0.1)
    clients = server.final_clients()
    assert [name for name, client in clients.items() if client["error"]] == ["faulty"]
    assert "of faulty" in server.log.partition("the run is over")[2]
    assert "check this client's learning rate" in faulty.log


# 6. It is never clearly behind a stock preset. tests/test_suite.py has more problems.


def deep():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 10))


@either_loop
def test_it_learns_more_than_the_stock_presets_from_the_same_work(lab, is_cut):
    torch.manual_seed(0)
    (inputs, labels), losses = clusters(1200, 10), {}
    for preset in ("trisafed", "fedavg", "fedbuff"):
        flags = ("--preset", preset, "--epochs", 10, "--min-clients", 4)
        server = lab.server(deep, *flags, settings={"train.epochs": 1}, state=preset)
        for number, held in enumerate(([0, 1], [2, 3, 4], [4, 5], [6, 7, 8, 9])):
            own = torch.isin(labels, torch.tensor(held))
            work = training(
                inputs[own], labels[own], is_cut, lr=0.01, loss=functional.cross_entropy
            )
            client = server.client(f"site-{number}", deep, work)
        (model := deep()).load_state_dict(client.result())
        losses[preset] = functional.cross_entropy(model(inputs), labels)
    assert losses["trisafed"] < min(losses["fedavg"], losses["fedbuff"]) / 2


@either_loop
def test_it_does_not_compound_the_momentum_of_a_sites_own_optimizer(lab, is_cut):
    torch.manual_seed(1)
    law = torch.randn(8, 1)
    sites = [rows(64, law) for _ in range(3)]
    server = lab.server(line, *limit(is_cut, 80, 80), "--min-clients", 3)

    def take_part(site, access):
        model, loader = line(), list(zip(*(part.split(32) for part in site), strict=True))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
        for task in Client(model=model, **access):
            for x, y in task.batches(loader) if is_cut else loader:
                optimizer.zero_grad()
                functional.mse_loss(model(x), y).backward()
                optimizer.step()
            task.submit(examples=64)
        return model.state_dict()

    for number, site in enumerate(sites):
        client = lab.spawn(partial(take_part, site, server.access(f"site-{number}")))
    assert distance_from_pooled(client.result(), sites) < 0.02
    # The mean of 0.9 and 0.9², once the optimizers have any momentum.
    inertias = [closed["inertia"] for closed in server.rounds()]
    assert (inertias[0], median(inertias)) == (0, pytest.approx(0.855))


@either_loop
@pytest.mark.parametrize(
    ("lr", "momentum", "batch"), [(0.65, 0, 128), (0.01, 0.9, 32), (0.03, 0.9, 64)]
)
def test_it_is_stable_where_fedavg_is(lab, is_cut, lr, momentum, batch):
    """At nine tenths of the largest stable rate, and with a momentum that the client cannot see."""
    torch.manual_seed(1)
    law = torch.randn(8, 1)
    sites = [rows(128, law) for _ in range(3)]
    server = lab.server(line, *limit(is_cut, 130, 130), "--min-clients", 3)
    for number, site in enumerate(sites):
        loader, speed = list(zip(*(p.split(batch) for p in site), strict=True)), torch.zeros(1, 8)

        def work(task, model, loader=loader, speed=speed):
            for x, y in task.batches(loader) if is_cut else loader:
                (slope,) = torch.autograd.grad(functional.mse_loss(model(x), y), model.weight)
                model.weight.data -= lr * speed.mul_(momentum).add_(slope)
            task.submit(examples=128)

        client = server.client(f"site-{number}", line, work)
    assert distance_from_pooled(client.result(), sites) < 0.05


def test_under_adam_a_quick_site_gets_no_lead(lab):
    """Each site pulls as hard from near as from far, so only an even start ends in the middle."""
    server = lab.server(zero, "--rounds", 20, "--min-clients", 2)

    def take_part(goal, pause, access):
        model = zero()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        for task in Client(model=model, **access):
            optimizer.zero_grad()
            (model.w - goal).square().sum().backward()
            optimizer.step()
            time.sleep(pause)
            task.submit(examples=1)
        return model.w.item()

    lab.spawn(partial(take_part, 1, 0, server.access("quick")))
    slow = lab.spawn(partial(take_part, -1, 0.1, server.access("slow")))
    assert slow.result() == pytest.approx(0, abs=0.1)


def zero():
    return holding(w=torch.zeros(1))


def test_a_site_that_hangs_stalls_nobody_and_is_named_at_the_end(lab):
    server = lab.server(three, "--rounds", 20, "--min-clients", 3)
    server.client("hangs", three, lambda t, m: signal.pause() if t.round > 1 else adding(1)(t, m))
    for name in "ab":
        server.client(name, three, adding(1))
    server.wait_for_log("The last rounds went without hangs")

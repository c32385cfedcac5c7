"""`task.batches`, and the length of tasks, through a real server."""

import time

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tests.harness import wait_for
from tests.models import adding, three
from tests.raw_client import RawClient
from trisafed.client import Client, TrisaFedError
from trisafed.client.batches import Meter
from trisafed.client.inertia import Inertia
from trisafed.common.proto import federation_pb2 as pb


@pytest.mark.parametrize(("seconds", "steps"), [(10, 3), (9, 3), (8.9, 2), (0.1, 1), (0, 20)])
def test_a_task_takes_the_steps_that_fit_and_at_least_one(seconds, steps):
    weights = torch.zeros(2)
    meter = Meter(seconds, lambda examples: 0.75 * examples, lambda: [weights], lambda: 0)
    for _ in meter.limit([{"x": torch.zeros(4, 9)}] * 20):
        weights += torch.tensor([3, 4])
    work = meter.work(passes=1)
    assert (work.steps, work.seconds) == (steps, 3 * steps)
    assert work.distances == {1: [5], 2: [5, 10], 3: [5, 10, 15], 20: []}[steps]


@pytest.mark.parametrize(("seconds", "batches"), [(1, 5), (14, 10), (15, 15)])
def test_a_step_that_gathers_gradients_is_not_cut_in_two(seconds, batches):
    weights, inertia = torch.zeros(1, requires_grad=True), Inertia()
    optimizer = torch.optim.SGD([weights], lr=1)
    meter = Meter(seconds, lambda examples: examples, lambda: [weights], inertia.steps)
    for number in meter.limit(range(1, 100)):
        weights.sum().backward()
        if number % 5 == 0:
            optimizer.step()
            optimizer.zero_grad()
    assert (number, meter.work(passes=1).steps, weights.item()) == (batches, batches / 5, -batches)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(10))


def taken(server, loader, tasks, most=None):
    """The batches of each task, by a loop that breaks off after `most`."""
    found = []
    for task in Client(model=three(), **server.access("a")):
        found.append([])
        for batch in task.batches(loader()):
            found[-1].append(int(batch))
            if len(found[-1]) == most:
                break
        task.submit(examples=10)
        if len(found) == tasks:
            break
    return found


@pytest.mark.parametrize("is_made_anew", [False, True])
@pytest.mark.parametrize("make", [lambda: list(range(10)), lambda: DataLoader(Stream())])
def test_it_carries_on_where_the_last_task_stopped(lab, make, is_made_anew):
    server, kept = lab.server(three, "--rounds", 9), make()
    found = taken(server, make if is_made_anew else lambda: kept, tasks=3, most=4)
    assert found == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1]]


def test_counted_in_rounds_a_task_is_its_whole_passes_however_long_they_take(lab):
    server = lab.server(three, "--rounds", 2, settings={"train.epochs": 2})
    for task in Client(model=three(), **server.access("a")):
        loader, seen = [1, 2, 3], []
        for _ in range(task.epochs):  # as a script may, although one call would do
            for batch in task.batches(loader):
                seen.append(batch)
                time.sleep(0.15)
        assert seen == [1, 2, 3] * 2
        task.submit(examples=3)


def test_two_loaders_keep_their_own_places(lab):
    server, pairs = lab.server(three, "--rounds", 2), []
    letters, numbers = "abc", range(5)
    for task in Client(model=three(), **server.access("a")):
        pairs += zip(task.batches(letters), task.batches(numbers), strict=False)
        task.submit(examples=3)
    assert pairs == list(zip("abcabc", [0, 1, 2, 3, 4, 0], strict=True))


def test_an_empty_loader_gives_nothing_and_a_generator_is_refused(lab):
    for task in Client(model=three(), **lab.server(three).access("a")):
        assert list(task.batches([])) == []
        with pytest.raises(TrisaFedError, match="a generator is used up after one pass"):
            task.batches(number for number in range(3))
        break


@pytest.mark.parametrize("loader", [range(10), DataLoader(Stream())], ids=["sized", "stream"])
def test_epochs_count_the_work_that_was_done(lab, loader):
    server = lab.server(three, "--epochs", 2)
    assert sum(map(len, taken(server, lambda: loader, tasks=99, most=1))) == 20
    assert server.status()["ended"] == "the clients have trained on 2 times their data"


def test_a_loop_that_ignores_the_servers_epochs_makes_one(lab):
    server = lab.server(three, "--epochs", 6, settings={"train.epochs": 3})
    server.client("a", three, adding(1)).result()
    assert server.status()["round"] == 6


def test_the_built_in_trainer_stops_by_the_deadline(lab):
    server = lab.server(line, "--epochs", 1)

    def loss(outputs, targets):
        time.sleep(0.02)
        return (outputs - targets).square().mean()

    data = TensorDataset(torch.randn(3200, 1), torch.randn(3200, 1))
    Client(model=line(), **server.access("a")).fit(data, loss)
    assert server.status()["round"] > 1  # its 100 steps take at least four first tasks' time


def line():
    return torch.nn.Linear(1, 1)


def answer(client, task, steps):
    work = pb.Work(passes=0.01, steps=steps, seconds=1e-6 * steps)
    return client.push(client.chunks(task, work=work))


def test_tasks_are_cut_only_while_every_loop_can_be(lab):
    server = lab.server(three, "--min-clients", 2)
    cut, plain = (RawClient(server.address, name, three()) for name in ("cut", "plain"))
    tasks = cut.task(), plain.task()
    assert [task.seconds for task in tasks] == [0.5, 0.5]
    answer(plain, tasks[1], steps=0)
    answer(cut, tasks[0], steps=5)
    task = cut.task()
    assert task.seconds == 0
    plain.close()
    wait_for(lambda: "plain left" in server.log)
    answer(cut, task, steps=5)
    assert cut.task().seconds > 0

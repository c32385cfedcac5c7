"""What `fit` and the loop make of unusual data, and of models that change under them."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import fuse_linear_bn_eval
from torch.utils.data import IterableDataset, TensorDataset

from trisafed.client import Client, TrisaFedError
from trisafed.client.statistics import Census
from trisafed.common.supervised import score, standard_loss


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def signs(count):
    labels = torch.arange(count) % 2
    return 2.0 * labels[:, None] - 1, labels


class Signs(IterableDataset):
    def __iter__(self):
        return zip(*signs(65), strict=True)  # the last batch would be of one


def mostly_unlabelled():
    inputs, labels = signs(400)
    labels[8:] = -100  # some batches have no label at all
    return TensorDataset(inputs, labels)


@pytest.mark.parametrize(("make", "examples"), [(Signs, 65), (mostly_unlabelled, 400)])
def test_fit_learns_from_a_stream_and_past_missing_labels(lab, make, examples):
    server = lab.server(normed, "--rounds", 4, settings={"train.lr": 0.2, "train.batch_size": 32})
    model = normed()
    assert score(model, TensorDataset(*signs(2)))[1]["loss"] > 0.6
    Client(model=model, **server.access("a")).fit(make())
    _, metrics = score(model, TensorDataset(*signs(2)))
    assert metrics["accuracy"] == 1 and metrics["loss"] < 0.3
    assert server.final_clients()["a"]["examples"] == examples


@pytest.mark.parametrize("examples", [None, lambda: 8])
def test_a_stream_that_can_be_read_only_once_is_refused(lab, examples):
    class Once(IterableDataset):
        rest = zip(*signs(8), strict=True)

        def __iter__(self):
            return self.rest

    client = Client(model=normed(), examples=examples, **lab.server(normed).access("a"))
    with pytest.raises(TrisaFedError, match="empty when it was read a second time"):
        client.fit(Once())
    with pytest.raises(TrisaFedError, match="a zip is soon used up"):
        client.fit(Once.rest)


def test_an_endless_stream_goes_on_where_the_last_task_stopped(lab):
    class Endless(IterableDataset):
        def __iter__(self):
            return ((torch.rand(1), number) for number in itertools.count())

    def loss(outputs, targets):
        seen.extend(targets.tolist())
        return outputs.square().mean()

    seen, settings = [], {"train.epochs": 1, "train.batch_size": 2}
    server = lab.server(normed, "--rounds", 3, settings=settings)
    Client(model=normed(), examples=lambda: 4, **server.access("a")).fit(Endless(), loss)
    assert seen == list(range(12))


@pytest.mark.parametrize("logits", [[0, math.log(3)], [math.log(3)]], ids=["two", "one"])
def test_a_missing_label_counts_for_nothing(logits):
    model = nn.Linear(1, len(logits))
    model.bias.data = torch.tensor(logits)  # class 1 has a chance of 3/4
    labels = torch.tensor([1, 1, 1] + [-100] * 300 + [0])
    examples, metrics = score(model, TensorDataset(torch.zeros(304, 1), labels))
    assert (examples, metrics) == (4, pytest.approx({"accuracy": 0.75, "loss": 0.562335}))
    assert standard_loss(model(torch.zeros(2, 1)), labels[3:5]) == 0
    assert Census.of(labels).counts == Census.of([[0], [1, 1, 1, -100]]).counts == {"0": 1, "1": 3}


def test_labels_that_do_not_fit_the_outputs_are_explained():
    with pytest.raises(TrisaFedError, match="stands for no label, make it -100"):
        standard_loss(torch.zeros(2, 3), torch.tensor([0, -1]))
    with pytest.raises(TrisaFedError, match=r"shape \[5\], but the model puts out \[5, 3\]"):
        standard_loss(torch.zeros(2, 5, 3), torch.zeros(2, 5).long())


def fuse(model):
    model[0], model[1] = fuse_linear_bn_eval(*model.eval()[:2]), nn.Identity()


@torch.inference_mode()
def replace_a_buffer(model):
    model[1].running_var = model[1].running_var * 2


@torch.inference_mode()
def convert(model):
    model.double()


def test_a_tensor_that_vanishes_or_becomes_read_only_is_named(lab):
    server = lab.server(normed)
    for change, message in (
        (fuse, "'1.weight' has vanished"),
        (replace_a_buffer, "'1.running_var' was made under torch.inference_mode"),
        (convert, "'0.weight' was made under torch.inference_mode"),
    ):
        model = normed()
        with pytest.raises(TrisaFedError, match=message):
            for task in Client(model=model, **server.access(change.__name__)):
                change(model)
                task.submit(examples=1)

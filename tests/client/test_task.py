import pytest
import torch

from tests.models import three
from trisafed.client import Client, TrisaFedError

PRIOR = {"train.label_prior": True}


def test_the_label_prior_lowers_only_the_missing_classes(lab):
    server = lab.server(three, settings=PRIOR)
    for task in Client(model=three(), labels=lambda: [0] * 31 + [1], **server.access("a")):
        # The classes that it holds have 16 examples on average, and 16^−¾ is an eighth.
        assert task.with_prior(torch.zeros(1, 3)).exp().tolist()[0] == pytest.approx([1, 1, 1 / 8])
        pixel = task.with_prior(torch.zeros(1, 4, 5, 5))[0, :, 4, 4]
        assert pixel.exp().tolist() == pytest.approx([1, 1, 1 / 8, 1 / 8])
        assert task.with_prior(torch.zeros(4)).tolist() == [0] * 4
        assert (task.round, task.epochs, task.batch_size, task.lr) == (1, 1, 32, 0.05)
        assert task.proximal() == 0
        break


def test_a_device_with_one_class_lowers_none(lab):
    server = lab.server(three, settings=PRIOR)
    task = next(iter(Client(model=three(), labels=lambda: [1] * 9, **server.access("a"))))
    assert task.with_prior(torch.zeros(1, 3)).tolist() == [[0, 0, 0]]


def test_a_run_without_the_prior_leaves_logits_alone(lab):
    server, logits = lab.server(three), torch.zeros(1, 3)
    task = next(iter(Client(model=three(), labels=lambda: [0], **server.access("a"))))
    assert task.with_prior(logits) is logits


def test_mistakes_in_the_loop_are_named_and_leave_the_task_open(lab):
    server = lab.server(three, "--rounds", 1, settings=PRIOR)
    for task in Client(model=three(), labels=lambda: ["cat"], **server.access("a")):
        with pytest.raises(
            TrisaFedError, match="labels that number the model's 3 outputs, not 'cat'"
        ):
            task.with_prior(torch.zeros(1, 3))
        with pytest.raises(TrisaFedError, match="whole number from 0, not -1"):
            task.submit(examples=-1)
        with pytest.raises(TrisaFedError, match="single numbers"):
            task.submit(examples=1, metrics={"loss": [1, 2]})
        with pytest.raises(TrisaFedError, match="65 metrics are more than the limit of 64"):
            task.submit(examples=1, metrics={str(number): 1 for number in range(65)})
        assert task.submit(examples=1)
        with pytest.raises(TrisaFedError, match="already been submitted"):
            task.submit(examples=1)
    with pytest.raises(TrisaFedError, match="labels must be a function"):
        Client("a.invite", three(), labels=[0, 1])


def test_the_label_that_torch_ignores_is_no_class(lab):
    labels = [0] * 16 + [1] * 16 + [-100] * 50
    server = lab.server(three, settings=PRIOR)
    task = next(iter(Client(model=three(), labels=lambda: labels, **server.access("a"))))
    assert task.with_prior(torch.zeros(1, 3)).exp().tolist()[0] == pytest.approx([1, 1, 1 / 8])


def test_a_report_that_the_server_refuses_raises(lab):
    server = lab.server(three)
    for number in range(100):  # the refusal races with the server's welcome
        client = Client(model=three(), examples=lambda: -1, **server.access(f"a{number}"))
        with pytest.raises(TrisaFedError, match="the example count is -1"):
            next(iter(client))

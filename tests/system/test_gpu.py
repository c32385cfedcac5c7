"""Models on a GPU, through real processes."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from trisafed.client import Client
from trisafed.common.supervised import score

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
PRESETS = pytest.mark.parametrize("preset", ["fedavg", "fedyogi", "trisafed"])
SITES = {"a": [0, 1], "b": [1, 2]}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 3))


def narrow_network():
    return network().bfloat16()


def blobs(classes, count=600):
    labels = torch.tensor(classes).repeat(count // len(classes))
    noise = torch.randn(len(labels), 3, generator=torch.Generator().manual_seed(sum(classes)))
    return TensorDataset(6 * torch.eye(3)[labels] + noise, labels)


def own_loop(client, model, data):
    weight = model[0].weight
    inputs, labels = data.tensors[0].to(weight), data.tensors[1].cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for task in client:
        for batch in torch.randperm(len(labels)).split(30):
            logits = task.with_prior(model(inputs[batch]))
            loss = nn.functional.cross_entropy(logits, labels[batch]) + task.proximal()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        task.submit(len(labels), {"loss": loss, "proximal": task.proximal()})


def built_in_loop(client, model, data):
    client.fit(data)


@PRESETS
@pytest.mark.parametrize("build", [network, narrow_network])
def test_a_model_on_the_gpu_learns_and_ends_as_the_exported_one(lab, preset, build):
    flags = ("--preset", preset, "--rounds", 30, "--min-clients", 2)
    server = lab.server(build, *flags, settings={"train.proximal": 0.01})

    def site(name, loop):
        access = server.access(name)

        def job():
            model, data = build().cuda(), blobs(SITES[name])
            loop(Client(model=model, labels=lambda: data.tensors[1].cuda(), **access), model, data)
            assert all(tensor.is_cuda for tensor in model.state_dict().values())
            return model.cpu().state_dict()

        return lab.spawn(job, name)

    finals = [client.result() for client in [site("a", own_loop), site("b", built_in_loop)]]
    exported, model = server.exported(), build()
    for final in finals:
        torch.testing.assert_close(dict(final), exported, rtol=0, atol=0)
    assert exported["0.weight"].dtype == model[0].weight.dtype
    assert any(closed["metrics"].get("proximal", 0) > 0 for closed in server.rounds())
    model.load_state_dict(exported, strict=True)
    assert score(model, blobs([0, 1, 2]))[1]["accuracy"] > 0.9


@PRESETS
def test_the_client_command_trains_on_the_gpu(lab, preset):
    server = lab.server("table", "--preset", preset, "--rounds", 10)
    inputs, labels = blobs([0, 1, 2]).tensors
    rows = [f"{x},{y},{z},{label}" for (x, y, z), label in zip(inputs, labels, strict=True)]
    (lab.folder / "site.csv").write_text("\n".join(["x,y,z,kind", *rows, ""]))
    lab.run(
        *("client", "--insecure", "--server", server.address, "--name", "a", "--model", "table"),
        *("--data", "site.csv", "--label", "kind", "--device", "cuda", "--save", "own.safetensors"),
    ).result()
    assert server.wait() == 0
    assert server.status()["metrics"]["accuracy"] > 0.9
    saved = load_file(lab.folder / "own.safetensors")
    torch.testing.assert_close(saved, server.exported(), rtol=0, atol=0)

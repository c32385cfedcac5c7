"""An ordinary training script, plain.py, and its federated twin, federated.py.

    python plain.py 0

    trisafed server --model federated:build --eval-data sample --min-clients 2 --rounds 5 &
    trisafed invite site-0
    trisafed invite site-1
    python federated.py 0 &
    python federated.py 1
    trisafed export trisafed-state model.safetensors

When the twin's loop ends, `model` is the federation's final model.
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trisafed.client import Client
from trisafed.common.data.sources import open_source


def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 64), nn.ReLU(), nn.Linear(64, 10))


def load(split, rows=slice(None)):
    """The Fashion-MNIST sample stands in for your own data."""
    return TensorDataset(*open_source("sample", split=split).load(None)[rows])


def train(model, optimizer, dataset):
    for images, labels in DataLoader(dataset, batch_size=32, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()


if __name__ == "__main__":
    site = int(sys.argv[1])
    dataset = load("train", slice(site, None, 2))
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    client = Client(f"site-{site}.invite", model, labels=lambda: dataset.tensors[1])
    for task in client:
        train(model, optimizer, dataset)
        task.submit(examples=len(dataset))

    images, labels = load("test").tensors
    print(f"accuracy {(model(images).argmax(1) == labels).float().mean():.3f}")

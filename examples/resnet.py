"""A ResNet with BatchNorm, at two sites that hold different classes.

    trisafed server --model resnet:build --eval-data sample --min-clients 2 --rounds 8 &
    trisafed invite tops
    trisafed invite rest
    python resnet.py tops &
    python resnet.py rest
    trisafed export trisafed-state resnet.safetensors

BatchNorm needs no care: its statistics are averaged, and are never rounded or optimised.
"""

import sys

import torch
from torch import nn
from torch.nn import functional

from trisafed.client import Client
from trisafed.common.data.sources import open_source

CLASSES = {"tops": [0, 1, 2, 3, 4, 6], "rest": [1, 3, 5, 7, 8, 9]}


def convolution(inputs, outputs, size, stride):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3, 1)
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, images):
        return (self.second(self.first(images).relu()) + self.shortcut(images)).relu()


def build():
    stem = [convolution(1, 16, 3, 2), nn.ReLU()]
    blocks = [Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    return nn.Sequential(*stem, *blocks, *head).to(memory_format=torch.channels_last)


def train(model, images, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    model.train()
    for batch in torch.randperm(len(labels)).tensor_split(max(1, len(labels) // 32)):
        optimizer.zero_grad()
        functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()


if __name__ == "__main__":
    site = sys.argv[1]
    images, labels = open_source("sample").load(None)[::3]
    own = torch.isin(labels, torch.tensor(CLASSES[site]))
    images, labels = images[own], labels[own]

    model = build()
    for task in Client(f"{site}.invite", model, labels=lambda: labels):
        train(model, images, labels)
        task.submit(examples=len(labels))

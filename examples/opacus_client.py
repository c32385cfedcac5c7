"""Example-level differential privacy with Opacus, for a site that does not trust the server.

    trisafed server --model opacus_client:build --preset fedavg --eval-data sample --min-clients 2 &
    trisafed invite site-0
    trisafed invite site-1
    python opacus_client.py 0 &
    python opacus_client.py 1
    trisafed stop

A site trains until its budget is spent. Only noised weights leave it: no labels, no count, no loss.
site-N.spent is its ledger, which has to be kept for as long as the data is, across all runs.

Not covered: the time that a task takes grows with the data, and torch's noise is not cryptographic.
"""

import json
import secrets
import sys
from pathlib import Path

import torch
from filelock import FileLock
from opacus import GradSampleModule
from opacus.accountants import RDPAccountant
from opacus.optimizers import DPOptimizer
from torch import nn

from trisafed.client import Client
from trisafed.common.data.sources import open_source
from trisafed.common.files import write_private

EPSILON, DELTA = 2, 1e-5
# None of these may depend on the data. PrivacyEngine would take the rate and the scale of the noise
# from the number of examples, so its parts are put together by hand.
NOISE, CLIP, SAMPLE_RATE, STEPS, LR = 1.5, 1.0, 0.05, 25, 0.01


def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 10))


def private_sgd(model):
    return DPOptimizer(
        torch.optim.SGD(model.parameters(), lr=LR),
        noise_multiplier=NOISE,
        max_grad_norm=CLIP,
        expected_batch_size=None,
        loss_reduction="sum",
        generator=torch.Generator(),
    )


def spend(ledger):
    """Books a task's steps before they are taken, so that no crash forgets them. False if over."""
    with FileLock(f"{ledger}.lock"):
        accountant = RDPAccountant()
        accountant.history = json.loads(ledger.read_text()) if ledger.exists() else []
        accountant.history.append([NOISE, SAMPLE_RATE, STEPS])
        if (epsilon := accountant.get_epsilon(DELTA)) > EPSILON:
            return False
        write_private(ledger, json.dumps(accountant.history))
    print(f"ε {epsilon:.2f} of {EPSILON} spent")
    return True


def train(model, optimizer, images, labels):
    entropy = secrets.SystemRandom()
    for _ in range(STEPS):
        # The accounting holds for this way of sampling only. An empty batch gets its noise too.
        batch = [row for row in range(len(labels)) if entropy.random() < SAMPLE_RATE]
        optimizer.generator.manual_seed(entropy.getrandbits(63))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch], reduction="sum").backward()
        optimizer.step()


if __name__ == "__main__":
    site = int(sys.argv[1])
    images, labels = open_source("sample").load(None)[site::2]
    model = GradSampleModule(build(), loss_reduction="sum")
    optimizer = private_sgd(model)

    for task in Client(f"site-{site}.invite", model):  # no `labels`, `examples` or `evaluate`
        if not spend(Path(f"site-{site}.spent")):
            print("the budget is spent")
            break
        train(model, optimizer, images, labels)
        task.submit(examples=1)

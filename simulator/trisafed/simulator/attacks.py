"""What hostile devices do."""

from typing import Any

import torch
from torch.utils.data import Dataset

from trisafed.client.replica import Replica
from trisafed.common.data.examples import Examples
from trisafed.common.errors import TrisaFedError
from trisafed.simulator.scenario import Attack


@torch.no_grad()
def corrupt(replica: Replica, attack: Attack) -> None:
    """Reverse or scale the change that training has made."""
    if attack.kind != "labels":
        factor = -1 if attack.kind == "sign" else attack.factor
        for own, pulled in replica.pulled():
            own.copy_(pulled + factor * (own - pulled))


def mislabelled(part: Dataset[Any], whole: Dataset[Any]) -> Examples:
    """The first class becomes the last, the second the last but one, and so on."""
    if not (isinstance(part, Examples) and isinstance(whole, Examples)):
        raise TrisaFedError("attack.kind = 'labels' needs data from files, not from a factory")
    return Examples(
        part.inputs, whole.targets.min().item() + whole.targets.max().item() - part.targets
    )

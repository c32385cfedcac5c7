"""Devices' belongings, on disk: each is as large as a model, and there may be thousands."""

from pathlib import Path

import numpy as np
from torch import Tensor

from trisafed.server.storage.snapshots import load_tree, save_tree
from trisafed.simulator.device import Belongings

_SCORED_DEVICES = 10


class Lockers:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._with_local_layers: set[int] = set()

    def take(self, device: int) -> Belongings:
        if not (path := self._folder / str(device)).exists():
            return Belongings()
        tree = load_tree(path, "torch")
        residuals = {int(index): np.asarray(array) for index, array in tree["residuals"].items()}
        return Belongings(residuals, tree["local_layers"])

    def put(self, device: int, belongings: Belongings) -> None:
        if belongings.residuals or belongings.local_layers:
            save_tree(self._folder / str(device), vars(belongings), "torch")
        if belongings.local_layers:
            self._with_local_layers.add(device)

    def some_local_layers(self) -> list[dict[str, Tensor]]:
        """Of a few devices that have trained theirs, to score the model with."""
        devices = sorted(self._with_local_layers)[:_SCORED_DEVICES]
        return [self.take(device).local_layers for device in devices]

    def drop_residuals(self, device: int) -> None:
        """A client keeps them in memory, and forgets them after a refusal or a restart."""
        if (path := self._folder / str(device)).exists():
            kept = Belongings(local_layers=self.take(device).local_layers)
            path.unlink()
            self.put(device, kept)

"""Devices' belongings, on disk: each is as large as a model, and there may be thousands."""

from pathlib import Path

import numpy as np

from trisafed.server.storage.snapshots import load_tree, save_tree
from trisafed.simulator.device import Belongings


class Lockers:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def take(self, device: int) -> Belongings:
        if not (path := self._folder / str(device)).exists():
            return Belongings()
        tree = load_tree(path, "torch")
        residuals = {int(index): np.asarray(array) for index, array in tree["residuals"].items()}
        return Belongings(residuals, tree["local_layers"])

    def put(self, device: int, belongings: Belongings) -> None:
        if belongings.residuals or belongings.local_layers:
            save_tree(self._folder / str(device), vars(belongings), "torch")

    def drop_residuals(self, device: int) -> None:
        """A client keeps them in memory, and forgets them after a refusal or a restart."""
        if (path := self._folder / str(device)).exists():
            kept = Belongings(local_layers=self.take(device).local_layers)
            path.unlink()
            self.put(device, kept)

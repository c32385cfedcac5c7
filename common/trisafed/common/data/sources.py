"""The forms of `--data`."""

import gzip
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import Dataset

from trisafed.common.data.examples import Examples


class Source:
    def __init__(self, folder: Path, split: str) -> None:
        prefix = "train" if split == "train" else "t10k"
        images, labels = (
            np.frombuffer(
                gzip.decompress(next(folder.glob(f"{prefix}-{kind}*")).read_bytes()), np.uint8
            )
            for kind in ("images", "labels")
        )
        self._examples = Examples(
            torch.tensor(images[16:]).view(-1, 1, 28, 28), torch.tensor(labels[8:])
        )

    def summary(self) -> None:
        return None

    def load(self, schema: object) -> Dataset[Any]:
        return self._examples


def open_source(
    spec: str, *, label: str | None = None, split: Literal["train", "test"] = "train"
) -> Source:
    return Source(Path(__file__).with_name("sample") if spec == "sample" else Path(spec), split)

"""Nested dicts and lists of tensors in a safetensors file, with no pickle."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trisafed.common.errors import TrisaFedError
from trisafed.common.model_file import load_model_file, save_model_file


def save_tree(path: Path, tree: object) -> None:
    """Arrays come back as tensors, and the keys of dicts as strings."""
    tensors: dict[str, torch.Tensor] = {}

    def refer(value: object) -> object:
        if not isinstance(value, torch.Tensor | np.ndarray):
            raise TrisaFedError(f"cannot store optimizer state of type {type(value).__name__}")
        key = str(len(tensors))
        tensors[key] = torch.as_tensor(value).detach().contiguous()
        return {"$tensor": key}

    outline = json.dumps(tree, default=refer)
    save_model_file(path, tensors, {"tree": outline})


def load_tree(path: Path) -> Any:
    tensors, metadata = load_model_file(path)
    return json.loads(
        metadata["tree"],
        object_hook=lambda node: tensors[node["$tensor"]] if "$tensor" in node else node,
    )

"""Nested dicts and lists of arrays in a safetensors file, with no pickle."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from trisafed.common.errors import TrisaFedError
from trisafed.common.model_file import Framework, load_model_file, save_model_file


def save_tree(path: Path, tree: object, framework: Framework = "numpy") -> None:
    """The keys of dicts come back as strings. With torch, arrays come back as tensors."""
    leaves: dict[str, Any] = {}

    def refer(value: object) -> object:
        key = str(len(leaves))
        leaves[key] = _as_tensor(value) if framework == "torch" else value
        return {"$tensor": key}

    outline = json.dumps(tree, default=refer)
    save_model_file(path, leaves, {"tree": outline}, framework)


def load_tree(path: Path, framework: Framework = "numpy") -> Any:
    leaves, metadata = load_model_file(path, framework)
    return json.loads(
        metadata["tree"],
        object_hook=lambda node: leaves[node["$tensor"]] if "$tensor" in node else node,
    )


def _as_tensor(value: object) -> object:
    import torch

    if not isinstance(value, torch.Tensor | np.ndarray):
        raise TrisaFedError(f"cannot store optimizer state of type {type(value).__name__}")
    return torch.as_tensor(value).detach().contiguous()

"""Nested dicts and lists of arrays in a safetensors file, with no pickle."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from trisafed.common.errors import TrisaFedError
from trisafed.common.files import sync
from trisafed.common.model_file import (
    Framework,
    load_model_file,
    save_model_file,
    saving_model_file,
)
from trisafed.server.integrity import file_checksum


def save_tree(path: Path, tree: object, framework: Framework = "numpy") -> None:
    """The keys of dicts come back as strings. With torch, arrays come back as tensors."""
    save_model_file(path, *_flattened(tree, framework), framework)


def save_checked_tree(path: Path, tree: object, framework: Framework) -> int:
    """Returns the file's checksum, which is taken from the cache while the disk is writing."""
    with (
        saving_model_file(path, *_flattened(tree, framework), framework) as draft,
        ThreadPoolExecutor(1, "checksum") as pool,
    ):
        checksum = pool.submit(file_checksum, draft)
        sync(draft)
        return checksum.result()


def _flattened(tree: object, framework: Framework) -> tuple[dict[str, Any], dict[str, str]]:
    leaves: dict[str, Any] = {}

    def refer(value: object) -> object:
        key = str(len(leaves))
        leaves[key] = _as_tensor(value) if framework == "torch" else value
        return {"$tensor": key}

    return leaves, {"tree": json.dumps(tree, default=refer)}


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

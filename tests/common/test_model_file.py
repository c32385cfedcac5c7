import pytest
import torch
from safetensors.torch import load_file, save_file

from trisafed.common.errors import TrisaFedError
from trisafed.common.model_file import load_model_file, save_model_file


def test_no_flipped_bit_changes_a_saved_model_in_silence(tmp_path):
    path, weights = tmp_path / "model.safetensors", torch.tensor([1.0, 2.0])
    save_model_file(path, {"w": weights}, {"schema": "{}"})
    assert torch.equal(load_file(path)["w"], weights)
    sound = path.read_bytes()
    for place in range(len(sound)):
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
        try:
            tensors, metadata = load_model_file(path)
        except TrisaFedError as error:
            assert "model.safetensors is damaged" in str(error)
        else:  # the checksum's own name was hit
            assert (tensors["w"].tolist(), metadata["schema"]) == ([1, 2], "{}")


@pytest.mark.parametrize("metadata", [None, {"round": "3"}])
def test_a_file_from_elsewhere_needs_no_checksum(tmp_path, metadata):
    save_file({"w": torch.ones(1)}, path := tmp_path / "model.safetensors", metadata)
    assert load_model_file(path) == ({"w": 1}, metadata or {})

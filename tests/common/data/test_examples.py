import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from trisafed.common.data.examples import Examples, hold_out, targets_of


def numbered(count):
    return Examples(torch.arange(count).view(-1, 1), torch.arange(count))


def test_byte_images_are_scaled_whether_taken_singly_or_in_a_batch():
    images = torch.tensor([0, 51, 255], dtype=torch.uint8).view(3, 1, 1, 1)
    examples = Examples(images, torch.tensor([7, 8, 9], dtype=torch.uint8))
    inputs, targets = examples[torch.tensor([2, 0])]
    assert (inputs.flatten().tolist(), targets.tolist()) == ([1, 0], [9, 7])
    assert (inputs.dtype, targets.dtype) == (torch.float32, torch.int64)
    assert examples[1][0] == torch.tensor(0.2)


def test_targets_are_found_through_wrappers():
    plain = TensorDataset(torch.zeros(3), torch.tensor([4, 5, 6]))
    assert targets_of(ConcatDataset([Subset(plain, [2, 0]), numbered(2)])).tolist() == [6, 4, 0, 1]
    assert targets_of(TensorDataset(torch.zeros(3))) is None
    assert targets_of(Dataset()) is None


def test_no_example_changes_side_as_data_grows():
    assert hold_out(numbered(10), 0.2)[1].targets.tolist() == [3, 8]
    held = hold_out(numbered(1000), 0.2)[1].targets
    assert (held[held < 10].tolist(), len(held)) == ([3, 8], 200)


def test_one_example_always_trains():
    assert [len(part) for part in hold_out(TensorDataset(torch.zeros(1)), 0.99)] == [1, 0]
    assert [len(part) for part in hold_out(numbered(0), 0.5)] == [0, 0]

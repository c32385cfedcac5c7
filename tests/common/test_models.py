import pytest
import torch
from torch.nn.functional import cross_entropy

from trisafed.common.data.schema import Schema, agree
from trisafed.common.data.sources import open_source
from trisafed.common.errors import TrisaFedError
from trisafed.common.models import build_model


def train(model, examples, loss, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for batch in torch.randint(len(examples), (steps, 32)):
        inputs, targets = examples[batch]
        optimizer.zero_grad()
        loss(model(inputs), targets).backward()
        optimizer.step()


def test_the_demo_model_scores_ten_classes():
    assert build_model("cnn")(torch.zeros(2, 1, 28, 28)).shape == (2, 10)


def test_the_image_model_learns_with_plain_sgd():
    torch.manual_seed(0)
    schema = Schema(kind="images", classes=list("0123456789"), channels=1, height=28, width=28)
    model = build_model("image", schema)
    train(model, open_source("sample").load(None), cross_entropy, steps=80)
    images, labels = open_source("sample", split="test").load(None)[:300]
    assert (model(images).argmax(1) == labels).float().mean() > 0.55


def test_the_table_model_predicts_in_the_users_units(tmp_path):
    torch.manual_seed(0)
    rows = "".join(f"{area},{9000 + 20 * area}\n" for area in range(100))
    (tmp_path / "t.csv").write_text(f"area,price\n{rows}")
    source = open_source(str(tmp_path / "t.csv"), label="price")
    schema = agree({"north": source.summary()})
    model, examples = build_model("table", schema), source.load(schema)
    train(model, examples, lambda a, b: ((a - b) / model.target_scale).square().mean(), steps=200)
    assert model(examples[50:51][0]).tolist() == pytest.approx([10_000], abs=50)
    assert model.state_dict()["target_scale"] == 512


def test_the_users_own_model_is_built():
    assert isinstance(build_model("torch.nn:Identity"), torch.nn.Identity)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("builtins:dict", "must return a torch.nn.Module, not dict"),
        ("tabel", "did you mean 'table'"),
        ("table", "takes its size from a table"),
    ],
)
def test_a_wrong_model_is_explained(spec, message):
    with pytest.raises(TrisaFedError, match=message):
        build_model(spec)


@pytest.mark.parametrize(("height", "width"), [(48, 64), (4, 20), (32, 32)])
def test_the_image_model_pools_as_stored_ones_did_but_in_a_way_that_mps_takes(height, width):
    schema = Schema(kind="images", classes=["a", "b"], channels=1, height=height, width=width)
    model, images = build_model("image", schema), torch.rand(2, 1, height, width)
    assert not any(isinstance(layer, torch.nn.AdaptiveAvgPool2d) for layer in model.body)
    outputs = model(images)
    model.body[12] = torch.nn.AdaptiveAvgPool2d(4)
    torch.testing.assert_close(outputs, model(images))

"""The built-in models, and the way to the user's own."""

from torch import Tensor, nn

from trisafed.common import plugins
from trisafed.common.data.schema import Schema
from trisafed.common.errors import TrisaFedError


class DemoCnn(nn.Module):
    """The demo's model: 1×28×28 images in, 10 classes out."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 16, 3, padding=1)
        self.conv2 = nn.Conv2d(16, 32, 3, padding=1)
        self.dense = nn.Linear(32 * 7 * 7, 64)
        self.head = nn.Linear(64, 10)

    def forward(self, images: Tensor) -> Tensor:
        features = nn.functional.max_pool2d(self.conv1(images), 2).relu()
        features = nn.functional.max_pool2d(self.conv2(features), 2).relu()
        scores: Tensor = self.head(self.dense(features.flatten(1)).relu())
        return scores


def needs_schema(spec: str) -> bool:
    return spec in ("table", "image")


def build_model(spec: str, schema: Schema | None = None) -> nn.Module:
    if ":" not in spec:
        return plugins.choose("--model", spec, {"cnn": DemoCnn})()
    model = plugins.call(spec)
    if not isinstance(model, nn.Module):
        raise TrisaFedError(f"'{spec}' must return a torch.nn.Module, not {type(model).__name__}")
    return model

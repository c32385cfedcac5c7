"""The built-in models, and the way to the user's own."""

import math

import torch
from torch import Tensor, nn

from trisafed.common import plugins
from trisafed.common.data.schema import Schema, SiteSummary
from trisafed.common.errors import TrisaFedError


def channels_last(model: nn.Module) -> None:
    """On a CPU, convolutions and pooling train about twice as fast in this memory format."""
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class DemoCnn(nn.Module):
    """The demo's model, by default for Fashion-MNIST."""

    is_static = True

    def __init__(self, channels: int = 1, height: int = 28, width: int = 28, classes: int = 10):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 16, 3, padding=1)
        self.conv2 = nn.Conv2d(16, 32, 3, padding=1)
        self.dense = nn.Linear(32 * (height // 4) * (width // 4), 64)
        self.head = nn.Linear(64, classes)
        channels_last(self)

    def forward(self, images: Tensor) -> Tensor:
        features = nn.functional.max_pool2d(self.conv1(images), 2).relu()
        features = nn.functional.max_pool2d(self.conv2(features), 2).relu()
        scores: Tensor = self.head(self.dense(features.flatten(1)).relu())
        return scores


class _SchemaModel(nn.Module):
    """Ends in class scores, or in one value per example in the user's own units."""

    is_static = True
    target_centre: Tensor
    target_scale: Tensor

    def __init__(self, body: nn.Module, features: int, schema: Schema) -> None:
        super().__init__()
        self.body = body
        self.head = nn.Linear(features, schema.outputs)
        self.is_regression = schema.task == "regression"
        if self.is_regression:
            self.register_buffer("target_centre", torch.tensor(schema.target.centre))
            self.register_buffer("target_scale", torch.tensor(schema.target.scale))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.body(inputs))
        if self.is_regression:
            return outputs.squeeze(-1) * self.target_scale + self.target_centre
        return outputs


class TableMlp(_SchemaModel):
    def __init__(self, schema: Schema) -> None:
        body = nn.Sequential(
            nn.Linear(schema.inputs, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()
        )
        super().__init__(body, 64, schema)


class GridMeans(nn.Module):
    """What `AdaptiveAvgPool2d` computes. MPS refuses that unless the grid divides the input."""

    def __init__(self, cells: int) -> None:
        super().__init__()
        self._cells = cells

    def forward(self, features: Tensor) -> Tensor:
        for axis in (2, 3):
            size, means = features.shape[axis], []
            for cell in range(self._cells):
                start, end = cell * size // self._cells, math.ceil((cell + 1) * size / self._cells)
                means.append(features.narrow(axis, start, end - start).mean(axis))
            features = torch.stack(means, axis)
        return features


class ImageCnn(_SchemaModel):
    def __init__(self, schema: Schema) -> None:
        layers: list[nn.Module] = []
        for inputs, outputs in ((schema.channels, 16), (16, 32), (32, 32)):
            # Unlike BatchNorm, GroupNorm keeps no statistics that would differ between sites.
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs)]
            layers += [nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        layers += [GridMeans(4), nn.Flatten(), nn.Linear(32 * 4 * 4, 64), nn.ReLU()]
        super().__init__(nn.Sequential(*layers), 64, schema)
        channels_last(self)


SIZED_BY_SCHEMA = {"table": TableMlp, "image": ImageCnn}


def built_in_for(schema: Schema) -> str:
    return "table" if schema.columns else "image"


def needs_schema(spec: str) -> bool:
    return spec in SIZED_BY_SCHEMA


def require_fitting_data(spec: str, data: Schema | SiteSummary | None) -> None:
    """For a model that takes its size from the data."""
    if data is None:
        raise TrisaFedError(
            f"the model '{spec}' takes its size from a table or an image folder; "
            "for other data, give a model as pkg.mod:build"
        )
    if spec == "table" and data.kind != "table" and not data.columns:
        raise TrisaFedError("the model 'table' needs a table, and this data has no columns")
    if spec == "image" and data.kind != "images" and not data.channels:
        raise TrisaFedError("the model 'image' needs images, and this data has none")


def move_to(model: nn.Module, device: str) -> nn.Module:
    try:
        return model.to(device)
    except (RuntimeError, AssertionError) as error:  # the second from a torch without CUDA
        raise TrisaFedError(f"cannot use the device '{device}': {error}") from error


def build_model(spec: str, schema: Schema | None = None) -> nn.Module:
    """A built-in model, or what the user's `pkg.mod:build` returns."""
    if spec == "cnn":
        return DemoCnn()
    if needs_schema(spec):
        require_fitting_data(spec, schema)
        assert schema
        return SIZED_BY_SCHEMA[spec](schema)
    if ":" not in spec:
        hint = plugins.suggestion(spec, ["cnn", *SIZED_BY_SCHEMA, "pkg.mod:build"])
        raise TrisaFedError(f"the model '{spec}' is unknown; {hint}")
    model = plugins.call(spec)
    if not isinstance(model, nn.Module):
        raise TrisaFedError(f"'{spec}' must return a torch.nn.Module, not {type(model).__name__}")
    return model

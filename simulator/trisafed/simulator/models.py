"""The model of the TrisaFed paper's experiments."""

from torch import nn

from trisafed.common.models import channels_last


def paper_cnn(channels: int = 1, side: int = 28) -> nn.Module:
    """For 28×28 images it has 1,693,322 parameters, 52,096 of them in the convolutions."""
    model = nn.Sequential(
        nn.Conv2d(channels, 32, 5),
        nn.ReLU(),
        nn.Conv2d(32, 64, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64 * ((side - 8) // 2) ** 2, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )
    model.is_static = True  # type: ignore[assignment]
    channels_last(model)
    return model


def paper_cnn_for_cifar() -> nn.Module:
    return paper_cnn(channels=3, side=32)

"""Images: the Fashion-MNIST sample at half its size, and drawn shapes."""

import copy

import torch
from torch import nn
from torch.nn import functional

from benchmarks.suite.benchmark import HELD_OUT, TUNING, Benchmark, Data, fleet, made_once
from benchmarks.suite.loops import ADAM, MOMENTUM, BuiltIn, OwnLoop
from benchmarks.suite.metrics import ACCURACY, DICE
from trisafed.common import settings
from trisafed.common.data.examples import Examples
from trisafed.common.data.sources import load_train_and_test

CLASSES = 10
PRETRAINING, FEDERATED = slice(2000), slice(2000, None)  # no site holds a pretraining image
SIDE = 16  # of the drawn images


def perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(14 * 14, 48), nn.ReLU(), nn.Linear(48, CLASSES))


def cnn(norm=nn.Identity):
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 4, stride=2, padding=1), norm(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, stride=2, padding=1), norm(16), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * 4 * 4, CLASSES)),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter = nn.Conv2d(1, 4, 3, padding=1)
        self.down = nn.Conv2d(4, 8, 4, stride=2, padding=1)
        self.up = nn.ConvTranspose2d(8, 4, 2, stride=2)
        self.leave = nn.Conv2d(8, 1, 3, padding=1)

    def forward(self, images):
        fine = self.enter(images).relu()
        coarse = self.up(self.down(fine).relu()).relu()
        return self.leave(torch.cat([fine, coarse], 1))


@made_once
def fashion():
    """The training and the test examples."""
    return [
        Examples((functional.avg_pool2d(part[:][0], 2) - 0.3) / 0.3, part.targets)
        for part in load_train_and_test("sample", None, settings.Data())[:2]
    ]


def _deal(sizes, odds, rows=slice(None)):
    """Each site draws by its own odds for the classes, and no image is at two sites."""
    images, labels = fashion()[0][rows]
    is_free, sites = torch.ones(len(labels)), []
    for size, own in zip(sizes, odds, strict=True):
        drawn = torch.multinomial(own[labels] * is_free, size)
        is_free[drawn] = 0
        sites.append((images[drawn], labels[drawn]))
    return sites


def _holding(classes):
    return torch.isin(torch.arange(CLASSES), torch.tensor(classes)).float()


def _tilted(sites):
    return torch.randn(sites, CLASSES).exp()


def _with_test(sites):
    return Data.of(sites, [fashion()[1][:]])


@made_once
def few_classes():
    sizes = [256, 96, 192, 128, 224, 96, 160, 256, 128, 192]
    held = [[(site + step) % CLASSES for step in (0, 3, 5)[: 2 + site % 2]] for site in range(10)]
    return _with_test(_deal(sizes, map(_holding, held)))


@made_once
def tilted_classes():
    return _with_test(_deal([544, 448, 320, 192, 96], _tilted(5)))


@made_once
def one_site():
    return _with_test(_deal([3200], torch.ones(1, CLASSES)))


@made_once
def even_sites():
    return _with_test(_deal([320] * 5, _tilted(5)))


def _by_another_camera(images, labels):
    return 0.6 * images.roll(1, 3) + 0.4, labels


@made_once
def other_camera():
    sites = _deal([320, 224, 128, 64], _tilted(4), FEDERATED)
    tests = [_by_another_camera(*fashion()[1][:])]
    return Data.of([_by_another_camera(*site) for site in sites], tests)


@made_once
def knows_fashion():
    examples = Examples(*fashion()[0][PRETRAINING])
    return OwnLoop(ADAM, lr=0.005, batch_size=64).pretrain(cnn(), examples, passes=12)


def _ellipses(count, contrast, background):
    places = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE))
    centres = 3 + (SIDE - 7) * torch.rand(count, 1, 2)
    radii = 2 + 3 * torch.rand(count, 1, 2)
    masks = (((places - centres) / radii).square().sum(2) < 1).view(count, 1, SIDE, SIDE)
    return background + contrast * masks + 0.5 * torch.randn(masks.shape), masks.long()


@made_once
def shapes():
    scanners = [(96, 1.5, 0.0), (72, 0.9, 0.3), (48, 0.6, -0.3), (24, 0.5, 0.1)]
    tests = [_ellipses(2 * count, *look) for count, *look in scanners]
    return Data.of([_ellipses(*scanner) for scanner in scanners], tests)


PROBLEMS = [
    Benchmark(
        "few-classes",
        "A CNN with the built-in trainer, at ten sites of 2 or 3 classes",
        TUNING,
        ACCURACY,
        fleet(10, fastest=200, spread=4, seconds=72),
        few_classes,
        cnn,
        BuiltIn(lr=0.05),
    ),
    Benchmark(
        "batch-norm",
        "A BatchNorm CNN with SGD and momentum, at five sites with their own mix of classes",
        HELD_OUT,
        ACCURACY,
        fleet(5, fastest=300, spread=3, seconds=46),
        tilted_classes,
        lambda: cnn(nn.BatchNorm2d),
        OwnLoop(MOMENTUM, lr=0.02, batch_size=32),
    ),
    Benchmark(
        "fine-tuning",
        "A pretrained CNN with Adam at a small rate, on shifted images at four sites, briefly",
        HELD_OUT,
        ACCURACY,
        fleet(4, fastest=200, spread=3, seconds=42),
        other_camera,
        lambda: copy.deepcopy(knows_fashion()),
        OwnLoop(ADAM, lr=0.0005, batch_size=32),
    ),
    Benchmark(
        "segmentation",
        "A U-Net with Adam, on shapes whose contrast differs among four sites",
        HELD_OUT,
        DICE,
        fleet(4, fastest=60, spread=3, seconds=48),
        shapes,
        UNet,
        OwnLoop(ADAM, lr=0.01, batch_size=8),
    ),
    Benchmark(
        "single-site",
        "An MLP with SGD and momentum, at a single site",
        HELD_OUT,
        ACCURACY,
        fleet(1, fastest=1000, spread=1, seconds=70, scores=10),
        one_site,
        perceptron,
        OwnLoop(MOMENTUM, lr=0.01, batch_size=32),
        validation=320,
    ),
    Benchmark(
        "faulty-site",
        "An MLP with SGD and momentum at five sites, one of whose changes are 100 times too large",
        HELD_OUT,
        ACCURACY,
        fleet(5, fastest=600, spread=3, seconds=20).changed(
            attack={"kind": "scale", "factor": 100}
        ),
        even_sites,
        perceptron,
        OwnLoop(MOMENTUM, lr=0.01, batch_size=32),
    ),
]

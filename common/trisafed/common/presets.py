"""Named sets of values, laid over the defaults."""

_FEDAVG: dict[str, object] = {
    "schedule.synchronous": True,
    "schedule.equal_time": False,
    "schedule.concurrency": None,
    "selection.name": "random",
    "layers.phase": 1,
    "layers.choose": "rounds",
    "layers.min_deep": 0,
    "weighting.freshness": "none",
    "weighting.information": "none",
    "weighting.damping": "none",
    "weighting.guard": False,
    "optimizer.name": "fedavg",
    "averaging.decay": 0,
    "wire.upload": "lossless",
    "wire.download": "lossless",
    "train.epochs": 3,
    "train.lr": 0.01,
    "evaluation.deliver": "last",
}
_FEDOPT = _FEDAVG | {"train.epochs": 5}
_ASYNCHRONOUS = _FEDAVG | {
    "schedule.synchronous": False,
    "schedule.concurrency": 12,
    "schedule.round_seconds": 600,
}
_FEDBUFF = _ASYNCHRONOUS | {
    "schedule.buffer": 4,
    "weighting.examples": False,
    "weighting.freshness": "polynomial",
    "weighting.damping": "always",
}
_BASIC = _ASYNCHRONOUS | {
    "schedule.buffer": 4,
    "stop.rounds": 100,
    "selection.name": "top_k",
    "layers.phase": 10,
    "layers.full": 2,
    "layers.warmup": 0,
    "layers.shallow_head": False,
    "weighting.examples": False,
    "weighting.freshness": "exponential",
    "weighting.information": "entropy",
    "weighting.average": "parameters",
}
_PAPER = _BASIC | {
    "schedule.concurrency": 6,
    "schedule.buffer": 6,
    "stop.rounds": None,
    "selection.name": "paper",
    "selection.sre": "paper",
    "layers.phase": 3,
    "layers.full": 1,
    "weighting.examples": True,
    "train.epochs": 2,
    "train.batch_size": 48,
    "train.lr": 0.003,
}

PRESETS: dict[str, dict[str, object]] = {
    "trisafed": {},
    "paper": _PAPER,
    "basic": _BASIC,
    "fedavg": _FEDAVG,
    "fedadam": _FEDOPT | {"optimizer.name": "fedadam"},
    "fedyogi": _FEDOPT | {"optimizer.name": "fedyogi"},
    "fedadagrad": _FEDOPT | {"optimizer.name": "fedadagrad"},
    "fedprox": _FEDAVG | {"train.proximal": 0.01},
    "fedbuff": _FEDBUFF,
    "fedasync": _FEDBUFF
    | {"schedule.buffer": 1, "weighting.average": "parameters", "optimizer.lr": 0.6},
}

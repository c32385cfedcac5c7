"""The whole set. Slow systems get few rounds, and start-up takes most of the time."""

from benchmarks.exchange.measure import Case


def _cases(model, clients, rounds, link=None):
    return [Case(system, model, clients, count, link) for system, count in rounds.items()]


# Ratios are to the first case of each.
COMPARISONS = {
    "large": _cases(
        "large",
        8,
        {
            "trisafed": 10,
            "trisafed-default": 14,
            "flower": 5,
            "flower-superlink": 3,
            "nvflare-streamed": 6,
            "nvflare-offload": 6,
            "appfl": 6,
            "appfl-chunked": 6,
            "bare-grpc": 10,
        },
    ),
    "large-32": _cases("large", 32, {"trisafed": 5, "nvflare-streamed": 4}),
    "small": _cases(
        "small",
        8,
        {"trisafed": 200, "flower": 200, "nvflare": 30, "appfl": 50, "bare-grpc": 200},
    ),
    "shaped": _cases("large", 8, {"trisafed-default": 6, "trisafed": 3, "flower": 4}, link=100),
    "huge": _cases("huge", 2, {"trisafed": 3, "trisafed-default": 3}),
    "tensors": [Case("trisafed", model, 4, 200) for model in ("few-tensors", "tiny-tensors")],
    "medium": _cases(
        "medium",
        5,
        {
            "trisafed": 40,
            "trisafed-default": 40,
            "flower": 20,
            "nvflare-streamed": 10,
            "appfl": 20,
            "bare-grpc": 40,
        },
    ),
}

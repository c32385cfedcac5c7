"""The run in words, for the log."""

from trisafed.common.layout import Layout, Role, TensorSpec
from trisafed.common.text import byte_count, metric_list
from trisafed.server.rules.facts import RoundClosed
from trisafed.server.rules.scores import Score

_NAMES_SHOWN = 6


def describe_round(closed: RoundClosed) -> str:
    shares = closed.shares
    names = [
        share.client
        + (f" ({share.staleness} late)" if share.staleness else "")
        + (" (not counted)" if not share.weight else " (shrunk)" if share.shrink else "")
        for share in shares[:_NAMES_SHOWN]
    ]
    if len(shares) > _NAMES_SHOWN:
        names.append(f"{len(shares) - _NAMES_SHOWN} more")
    full = sum(share.deep for share in shares)
    scopes = {0: "shallow layers", len(shares): "all layers"}
    parts = [
        f"round {closed.round}: {', '.join(names)}",
        scopes.get(full, f"all layers from {full} of {len(shares)}"),
        f"damped to {step:.0%}" if (step := closed.damping * closed.coverage) < 1 else "",
        f"training {metric_list(closed.metrics)}" if closed.metrics else "",
        f"{byte_count(closed.bytes_up)} up, {byte_count(closed.bytes_down)} down so far",
    ]
    return " | ".join(filter(None, parts))


def describe_score(score: Score) -> str:
    if score.source == "server":
        return f"score of round {score.round}: {metric_list(score.metrics)}"
    spreads = ", ".join(
        f"{key} {score.metrics[key]:.4g} ± {spread.deviation:.2g}"
        f" ({spread.low:.4g} to {spread.high:.4g})"
        for key, spread in score.spread.items()
    )
    return f"score of round {score.round} on {score.clients} client(s): {spreads}"


def describe_layout(layout: Layout) -> str:
    """The split, as the server shows it at start-up."""
    kinds: dict[str, list[TensorSpec]] = {}
    for group in layout:
        trained = "deep" if group.deep else "shallow"
        kind = trained if group.role is Role.TRAINED else group.role.value
        kinds.setdefault(kind, []).extend(slot.tensor for slot in group.slots)
    lines = []
    for kind, specs in kinds.items():
        layers = list(dict.fromkeys(spec.layer for spec in specs))
        shown = (
            layers if len(layers) <= 6 else [*layers[:3], f"({len(layers) - 4} more)", layers[-1]]
        )
        values = sum(spec.values for spec in specs)
        lines.append(f"{kind}: {values:,} values in {', '.join(shown)}")
    return "\n".join(lines)

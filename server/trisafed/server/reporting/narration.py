"""The run in words, for the log."""

from dataclasses import asdict

from trisafed.common.layout import Layout, Role, TensorSpec
from trisafed.common.text import byte_count, listed, metric_list
from trisafed.server.observing.logs import Told
from trisafed.server.observing.record import describe_privacy, summarize
from trisafed.server.rules.facts import RoundClosed
from trisafed.server.rules.scores import Score

_NAMES_SHOWN = 6


def describe_round(closed: RoundClosed, budget: float | None = None) -> str:
    shares = closed.shares
    row = summarize(vars(closed) | {"shares": list(map(vars, shares))})
    names = [
        share.client
        + (f" ({share.staleness} stale)" if share.staleness else "")
        + (" (not counted)" if not share.weight else " (shrunk)" if share.shrink else "")
        for share in shares[:_NAMES_SHOWN]
    ]
    if len(shares) > _NAMES_SHOWN:
        names.append(f"{len(shares) - _NAMES_SHOWN} more")
    parts = [
        f"round {closed.round}: {', '.join(names) or closed.cause}",
        row["scope"],
        f"damped to {row['step']:.0%}" if shares and row["step"] < 1 else "",
        "" if closed.epsilon is None else describe_privacy(closed.epsilon, budget),
        f"training {metric_list(closed.metrics)}" if closed.metrics else "",
        f"{byte_count(closed.bytes_up)} up, {byte_count(closed.bytes_down)} down so far",
    ]
    fields = {"event": "round", **row, "epsilon_budget": budget}
    return Told(" | ".join(filter(None, parts)), fields)


def describe_score(score: Score) -> str:
    return Told(_score_in_words(score), {"event": "score", **asdict(score)})


def _score_in_words(score: Score) -> str:
    where, parts = "", [metric_list(score.metrics)]
    if score.source == "clients":
        where = f" on {score.clients} client(s)"
        parts = [
            f"{key} {score.metrics[key]:.4g} ± {spread.deviation:.2g}"
            f" ({spread.low:.4g} to {spread.high:.4g})"
            + f" on {spread.clients} of them"
            * (spread.clients < score.clients)
            for key, spread in score.spread.items()
        ]
    parts += (f"{key} is not finite at {listed(names)}" for key, names in score.unusable.items())
    return f"score of round {score.round}{where}: {', '.join(filter(None, parts))}"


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

"""Whether the model is improving, and if it is not, what the record says about why."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from trisafed.common.text import listed
from trisafed.server.observing.causes import causes, is_blocked, is_paused
from trisafed.server.observing.history import Curve, History
from trisafed.server.observing.record import SOURCES, Json, Record, summarize
from trisafed.server.rules.metrics import sign_of

_RECENT_ROUNDS = 50
_NOTICEABLE = 0.005  # of the range that the metric has covered
_STALLED = 10  # times as long as the longest of the recent rounds
_TITLES = {
    1: ("good", "Improving"),
    0: ("warning", "Not improving"),
    -1: ("bad", "Getting worse"),
}


@dataclass(frozen=True)
class Trend:
    direction: int  # 1 for better, -1 for worse, 0 for a change within the noise
    before: float
    after: float
    since: int


def trend(curve: Curve, metric: str, sign: int) -> Trend | None:
    """The last fifth of a curve against the fifth before, unless its newest point has collapsed."""
    points, latest = curve.means(f"metric:{metric}"), curve.latest(f"metric:{metric}")
    if len(points) < 4:
        return None
    width = max(2, min(10, len(points) // 3), len(points) // 5)  # a short curve needs more of it
    values = [value for _, value in points]
    before, after = fmean(values[-2 * width : -width]), fmean(values[-width:])
    # A steady climb is no noise, so the steps are measured from their own middle.
    steps = [b - a for a, b in pairwise(values[-2 * width :])]
    usual = median(steps)
    noise = 1.05 * median(abs(step - usual) for step in steps)  # one point's standard deviation
    span, since = max(values) - min(values), points[-2 * width][0]
    if latest is not None and sign * (before - latest) > max(6 * noise, span / 4):
        return Trend(-1, before, latest, since)
    margin = max(2 * noise * (2 / width) ** 0.5, _NOTICEABLE * span)
    gain = sign * (after - before)
    return Trend((gain > margin) - (gain < -margin), before, after, since)


def judge(record: Record, history: History) -> Json:
    """`tone` is good, warning, bad or neutral."""
    recent = record.rounds_back_from(record.round, _RECENT_ROUNDS)
    tone, title, detail, reasons = _progress(record, history, recent)
    waited = record.now - record.opened
    longest = max((a["at"] - b["at"] for a, b in pairwise(recent)), default=float("inf"))
    if record.ended:
        tone, title = "bad" if tone == "bad" else "neutral", "Finished"
        detail = f"The run is over: {record.ended['reason']}. {detail}"
    elif not record.running:
        tone, title = "neutral", "Stopped"
        detail = f"Start the server on this folder to resume. {detail}"
    elif is_paused(record):
        tone, title = "neutral", "Paused"
    elif record.began is None:
        tone, title, detail = "neutral", "Not started", "No client has had a task yet."
    elif is_blocked(record) or waited > max(10, _STALLED * longest):
        tone, title, reasons = "bad", "Stalled", []
        detail = f"Round {record.round + 1} has been open for {waited:,.0f} s."
    reasons = list(dict.fromkeys(causes(record) + reasons))
    return {"tone": tone, "title": title, "detail": detail, "reasons": reasons}


def main_metric(record: Record) -> tuple[str, str, float] | None:
    """Its source, name and latest value. Scores come before what clients report of training."""
    reports = {source: (record.latest_scores[source] or {}).get("metrics") for source in SOURCES}
    for source, metrics in (reports | {"training": record.last.get("metrics")}).items():
        if metrics:
            names = [record.setting("evaluation.metric"), "accuracy", "loss", *sorted(metrics)]
            name = next(name for name in names if name in metrics)
            return source, name, metrics[name]
    return None


def _progress(
    record: Record, history: History, recent: Sequence[Json]
) -> tuple[str, str, str, list[str]]:
    if not history.is_complete:
        return "neutral", "Reading the history", f"{history.round:,} rounds so far.", []
    if not (main := main_metric(record)):
        if not record.round:
            return "neutral", "Too early to tell", "No round has closed yet.", []
        advice = "Give the server --eval-data, or give clients `evaluate`."
        return "neutral", "Not measured", f"No model has been scored yet. {advice}", []
    source, name, value = main
    label = f"Training {name}" if source == "training" else f"The {name}"
    sign = sign_of(name, None if source == "training" else record.setting("evaluation.goal"))
    form = ".1%" if name == "accuracy" and value <= 1 else ".4g"
    if not (found := trend(history.scores.get(source, history.rounds), name, sign)):
        return "neutral", "Too early to tell", f"{label} is {value:{form}}.", []
    change = (
        f"has gone from about {found.before:{form}} to" if found.direction else "has stayed near"
    )
    detail = f"{label} {change} {found.after:{form}} since round {found.since:,}."
    reasons = []
    if found.direction < 1:
        reasons = list(_suspicions(record, history, recent, is_scored=source != "training"))
        fallback = (
            "No client stands out. train.lr or optimizer.lr may be too high."
            if found.direction
            else "No client stands out. The model may have converged, or need another train.lr."
        )
        reasons = reasons or [fallback]
    return *_TITLES[found.direction], detail, reasons


def _suspicions(
    record: Record, history: History, recent: Sequence[Json], is_scored: bool
) -> Iterator[str]:
    shares = [share for closed in recent for share in closed["shares"]]
    lately = f"the last {len(recent)} rounds"
    if history.rollbacks and recent and history.rollbacks[-1]["round"] >= recent[-1]["round"]:
        yield "Round {round:,} went back to round {to:,}.".format(**history.rollbacks[-1])
    odd = Counter(share["client"] for share in shares if share["shrink"] or not share["weight"])
    if odd:
        names = listed([name for name, _ in odd.most_common()])
        yield f"In {lately}, updates from {names} were shrunk or not counted."
    if refused := [c["name"] for c in record.clients if c["discarded"] > c["updates"]]:
        yield f"Most updates from {listed(refused)} were discarded: see their last errors."
    weights: Counter[str] = Counter()
    for share in shares:
        weights[share["client"]] += share["weight"]
    for name, weight in weights.most_common(1) if len(record.clients) > 2 else ():
        if (part := weight / (weights.total() or 1)) > 0.6:
            yield f"{name} alone had {part:.0%} of the weight in {lately}."
    if shares and (staleness := fmean(share["staleness"] for share in shares)) > 10:
        yield f"Updates are {staleness:.0f} rounds stale on average; lower schedule.concurrency."
    steps = [summarize(closed)["step"] for closed in recent if closed["shares"]]
    if steps and (step := fmean(steps)) < 0.5:
        yield f"Steps were damped to {step:.0%} in {lately}, for stale updates."
    training = trend(history.rounds, "loss", -1)
    if is_scored and training and training.direction > 0:
        yield "Training loss is still falling, so clients may be overfitting their own data."
    if record.last.get("epsilon") is not None:
        yield "Privacy noise is added to every round, and limits how good the model can get."

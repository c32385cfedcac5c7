"""What the record says about why a model is not improving, and what can be done about it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

from trisafed.common.text import listed
from trisafed.server.observing.causes import NEW_RUN
from trisafed.server.observing.record import Json, Record


def leads(record: Record, recent: Sequence[Json], is_worse: bool, is_fitting: bool) -> list[str]:
    """`is_fitting`: what clients report of their training is still getting better."""
    found = list(_suspicions(record, recent))
    if is_worse and is_fitting:
        found.append("Training still improves, so clients may be overfitting their own data.")
    if not found:
        guess = (
            "The learning rate may be too high." if is_worse else "The model may have converged."
        )
        found.append(f"No client stands out. {guess}" + f" {NEW_RUN}" * is_worse)
    if is_worse and record.running and record.setting("server.keep_versions"):
        found.append("`trisafed rollback --state DIR` lists the rounds that it can go back to.")
    return found


def _suspicions(record: Record, recent: Sequence[Json]) -> Iterator[str]:
    shares = [share for closed in recent for share in closed["shares"]]
    lately = f"the last {len(recent)} rounds"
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
        yield (
            f"Updates are {staleness:.0f} rounds stale on average. They would be fresher in a new"
            " run with a lower schedule.concurrency."
        )
    steps = [closed["damping"] for closed in recent if closed["shares"]]
    if steps and (step := fmean(steps)) < 0.5:
        yield f"Steps were damped to {step:.0%} in {lately}, for stale updates."
    if record.last.get("epsilon") is not None:
        yield "Privacy noise is added to every round, and limits how good the model can get."

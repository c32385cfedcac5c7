"""Turning a round's buffer into the shares with which its updates count."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import fmean

from trisafed.common.errors import TrisaFedError
from trisafed.common.settings import Weighting
from trisafed.server.rules.facts import RoundClosed, Share, Update
from trisafed.server.rules.guard import Verdict
from trisafed.server.rules.state import State
from trisafed.server.rules.weighting import (
    Contribution,
    Weigher,
    freshness,
    mean_metrics,
    step_factors,
)

_LONGEST_ABSENCE = 10  # rounds that count, in a small fleet


def close_round(
    state: State,
    weigh: Weigher,
    settings: Weighting,
    cause: str,
    now: float,
    judge: Callable[[Update], Verdict],
    is_settling: bool,
) -> RoundClosed:
    # In client order, so that the sums do not depend on the order of arrival.
    buffer = sorted(state.buffer, key=lambda entry: (entry[0].client, entry[0].id))
    usual_entropy = _mean_or_one(update.entropy for _, update in buffer)
    usual_labels = _mean_or_one(update.labels for _, update in buffer)
    evens_out = is_settling and settings.steps and all(task.length for task, _ in buffer)
    factors = step_factors([u.work for _, u in buffer]) if evens_out else [1] * len(buffer)
    shares, reports = [], []
    for (task, update), factor in zip(buffer, factors, strict=True):
        verdict = judge(update)
        contribution = Contribution(
            update.client,
            verdict.examples,
            state.version - update.version,
            usual_entropy if update.entropy is None else update.entropy,
            update.labels or usual_labels,
            update.metrics,
            min(state.members[update.client].absence, max(_LONGEST_ABSENCE, len(state.members))),
        )
        weight = float(weigh(contribution, settings))
        if not 0 <= weight < math.inf:
            raise TrisaFedError(f"weighting '{settings.name}' gave the weight {weight}")
        reports.append((contribution.examples, update.metrics))
        shares.append(
            Share(
                task.id,
                task.client,
                contribution.examples,
                contribution.staleness,
                task.deep,
                update.bytes,
                0 if verdict.is_absurd else weight * factor,
                verdict.shrink,
                task.groups,
                task.at,
                update.at,
                update.work.seconds or None,
                verdict.limited,
                verdict.is_outlier,
                verdict.distrusted,
            )
        )
    total = sum(share.weight for share in shares)
    # Dividing by the total cancels a staleness that all share. Damping puts it back.
    total_if_fresh = sum(share.weight / freshness(share.staleness, settings) for share in shares)
    inertia = sum(s.weight * u.work.inertia for s, (_, u) in zip(shares, buffer, strict=True))
    return RoundClosed(
        round=state.version + 1,
        at=now,
        seconds=(state.paused_at or now) - (state.began or 0),
        cause=cause,
        shares=tuple(replace(share, weight=share.weight / (total or 1)) for share in shares),
        damping=total / total_if_fresh if total and settings.damping == "always" else 1,
        metrics=mean_metrics(reports),
        activated=tuple(state.activated.values()),
        inertia=inertia / (total or 1),
    )


def _mean_or_one(values: Iterable[float | None]) -> float:
    return fmean([value for value in values if value is not None] or [1])

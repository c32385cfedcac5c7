"""Turning a round's buffer into the shares with which its updates count."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from statistics import fmean

from trisafed.common.errors import TrisaFedError
from trisafed.common.settings import Weighting
from trisafed.server.rules.facts import RoundClosed, Share
from trisafed.server.rules.guard import Guard
from trisafed.server.rules.state import Member, State
from trisafed.server.rules.weighting import Contribution, Weigher, damping, freshness, mean_metrics

_LONGEST_ABSENCE = 10  # rounds that count, in a small fleet


def close_round(
    state: State,
    weigh: Weigher,
    settings: Weighting,
    cause: str,
    now: float,
    peers: Mapping[str, Member],
    coverage: float,
) -> RoundClosed:
    """`peers` are those whom the guard compares each update with."""
    # In client order, so that the sums do not depend on the order of arrival.
    buffer = sorted(state.buffer, key=lambda entry: (entry[0].client, entry[0].id))
    usual_entropy = _mean_or_one(update.entropy for _, update in buffer)
    usual_labels = _mean_or_one(update.labels for _, update in buffer)
    longest_absence = max(_LONGEST_ABSENCE, len(state.members))
    shares, reports = [], []
    for task, update in buffer:
        guard = Guard(update, peers) if settings.guard else None
        contribution = Contribution(
            update.client,
            guard.examples if guard else update.examples,
            state.version - update.version,
            usual_entropy if update.entropy is None else update.entropy,
            update.labels or usual_labels,
            update.metrics,
            min(state.members[update.client].absence, longest_absence),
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
                0 if guard and guard.is_absurd() else weight,
                guard.shrink() if guard else {},
                task.groups,
                task.at,
                update.at,
            )
        )
    total = sum(share.weight for share in shares)
    total_if_fresh = sum(share.weight / freshness(share.staleness, settings) for share in shares)
    round_freshness = total / total_if_fresh if total else state.usual_freshness
    return RoundClosed(
        round=state.version + 1,
        at=now,
        seconds=(state.paused_at or now) - (state.began or 0),
        cause=cause,
        shares=tuple(replace(share, weight=share.weight / (total or 1)) for share in shares),
        freshness=round_freshness,
        damping=damping(round_freshness, state.usual_freshness, settings),
        metrics=mean_metrics(reports),
        activated=tuple(state.activated.values()),
        coverage=coverage,
    )


def _mean_or_one(values: Iterable[float | None]) -> float:
    return fmean([value for value in values if value is not None] or [1])

"""ICA: which idle clients train next."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple, TypeAlias

from trisafed.common.settings import Selection

_LARGE = 10  # times the median number of examples


class Candidate(NamedTuple):
    name: str
    sre: float  # infinite if it has never trained
    examples: int | None
    waited: float  # seconds since its last task
    novelty: float = 0  # its earlier SRE, which halves with each task


@dataclass(frozen=True)
class Pool:
    idle: Sequence[Candidate]  # in name order
    busy: Sequence[Candidate]  # training, or done with this version
    slots: int
    random: random.Random
    settings: Selection


# Returns idle candidates, best first. The first `slots` of them train.
Selector: TypeAlias = Callable[[Pool], Sequence[Candidate]]


def sre_waiting(pool: Pool) -> Sequence[Candidate]:
    """SRE and waiting time, each as a share of its total, so that steady clients get a turn."""
    total_sre = sum(client.sre for client in pool.idle if client.sre < math.inf) or 1
    total_wait = sum(client.waited for client in pool.idle) or 1
    return sorted(
        pool.idle,
        key=lambda client: (client.sre / total_sre + client.waited / total_wait, client.waited),
        reverse=True,
    )


def novelty(pool: Pool) -> Sequence[Candidate]:
    """Like `sre_waiting`, but new data is worth a few tasks, and a slight change little."""
    news = [max(client.sre, client.novelty) for client in pool.idle]
    # Turns in a fixed order would bring those with the same news round in one convoy.
    waits = [client.waited * pool.random.uniform(0.5, 1) for client in pool.idle]
    total_news = 1 + sum(bits for bits in news if bits < math.inf)
    total_wait = sum(waits) or 1
    # A round that lacked a client with several slots' worth of the data would head elsewhere.
    fleet = [client.examples or 0 for client in (*pool.idle, *pool.busy)]
    large = max(sum(fleet) / (pool.slots + len(pool.busy) or 1), _LARGE * median(fleet or [0]))
    scores = [
        ((client.examples or 0) > large, bits / total_news + wait / total_wait, wait)
        for client, bits, wait in zip(pool.idle, news, waits, strict=True)
    ]
    return [
        pool.idle[at] for at in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    ]


def top_k(pool: Pool) -> Sequence[Candidate]:
    return sorted(pool.idle, key=lambda client: (client.sre, client.waited), reverse=True)


def paper(pool: Pool) -> Sequence[Candidate]:
    """A random draw from the fleet's top share by n·e^SRE."""
    fleet = sorted(
        [*pool.idle, *pool.busy],
        key=lambda client: (math.log(client.examples or 1) + client.sre, client.waited),
        reverse=True,
    )
    top = {client.name for client in fleet[: math.ceil(pool.settings.share * len(fleet))]}
    return [client for client in at_random(pool) if client.name in top]


def at_random(pool: Pool) -> Sequence[Candidate]:
    return pool.random.sample(pool.idle, len(pool.idle))

"""Keeps one faulty client from wrecking the model, without muting an honest one that differs.

Each update is compared with the other clients'. One that is far larger is clipped, never scaled
towards zero, and to a norm that its client cannot raise.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from statistics import median_high, median_low

from trisafed.common.errors import Refused
from trisafed.server.rules.facts import Section, Update, trained_norm
from trisafed.server.rules.state import Member

_TOLERANCE = 4  # times the others' norm
# These three are shares of the model's norm.
_CREDIT = 0.2  # for a client's first outlier; its n-th gets an n-th of this
_CREDIBLE = 0.5  # a larger update gets no credit
_SLIGHT = 0.01  # growth from a norm below this says nothing
_PAROLE = 0.4  # of that, for a client whose last update was limited
_PLAUSIBLE = 16  # times the others' norm, up to which an outlier may be an honest one
_STEADY = 0.8  # the cosine between its updates
_TRIALS = 4  # outliers that are clipped no further than to the allowed norm
_NEARER = 0.97  # of its largest norm
_SATISFIED = 0.8  # of an earlier norm, below which a heavy client is believed
_MOST_WIDENING = 1000
_ABSURD = 100  # times the allowed norm; an update beyond it is not counted
_NORM_WITHOUT_PEERS = 1e6  # allowed while there is nobody to compare with
_NORM_SUSPECT = 1e4  # a first round waits for others to compare such an update with
_EXAMPLES_ABSURD = 1000  # times the others'
_EXAMPLES_ALWAYS_BELIEVED = 10**7
_PEERS = 100  # enough for a median

GUARDED_FLEET = 3  # of two clients that disagree, either may be the faulty one
ADVICE = "check this client's learning rate and the scale of its data"


@dataclass(frozen=True)
class Verdict:
    examples: int  # as many as are believed
    shrink: dict[Section, float] = field(default_factory=dict)
    limited: str = ""  # why
    is_outlier: bool = False
    distrusted: bool = False
    is_absurd: bool = False


def believed(examples: int, others: Iterable[int]) -> int:
    """A count that no site would have beside these others counts as theirs."""
    typical = int(_typical(others))
    is_absurd = typical and examples > max(_EXAMPLES_ABSURD * typical, _EXAMPLES_ALWAYS_BELIEVED)
    return typical if is_absurd else examples


def is_suspect(update: Update) -> bool:
    return trained_norm(update.norms) > _NORM_SUSPECT


class Guard:
    """Judges one update."""

    def __init__(self, update: Update, members: Mapping[str, Member], model_norm: float) -> None:
        others = (m for name, m in members.items() if m.updates and name != update.client)
        self._peers = list(islice(others, _PEERS))
        self._update, self._own = update, members.get(update.client) or Member()
        self._model_norm = model_norm
        self._usual_examples = int(_typical(peer.examples for peer in self._peers))

    def refuse_if_absurd(self) -> None:
        # A single peer may itself be the faulty one, and must not get to shut others out.
        if len(self._peers) != 1 and self.verdict().is_absurd:
            others = "other clients' updates" if self._peers else "any sane update"
            raise Refused(f"the update is over a hundred times as large as {others}; {ADVICE}")

    def verdict(self) -> Verdict:
        update = self._update
        examples = believed(update.examples, (peer.examples for peer in self._peers))
        distrusted = self._is_distrusted()
        widening = self._widening(examples)
        shrink: dict[Section, float] = {}
        excess = 0.0
        for section, norm in update.norms.items():
            first = _typical(peer.first_norms.get(section, 0) for peer in self._peers)
            latest = _typical(peer.norms.get(section, 0) for peer in self._peers)
            # All updates may grow together. But the others' corrections of a client that was
            # limited must not be what sets it free.
            usual = max(first, latest * (_PAROLE if self._own.limited else 1))
            allowed = _TOLERANCE * widening * usual or _NORM_WITHOUT_PEERS
            if norm <= allowed and (section == "statistics" or not distrusted):
                continue
            if section == "statistics":  # these follow the scale of a site's data
                shrink[section] = allowed / norm
                continue
            is_plausible = not distrusted and norm <= _PLAUSIBLE * usual
            if is_plausible and self._has_a_goal():
                continue
            # A few larger steps let it show a goal. New classes need them too. A fault never ends.
            number = 1 + self._own.outliers
            trial = is_plausible * _TOLERANCE * first * min(1, _TRIALS / number) ** 2
            limit = max(
                min(first or allowed, latest or allowed), trial, self._credit(norm) / number
            )
            excess = max(excess, norm / max(allowed, _CREDIBLE * self._model_norm))
            if norm > limit:
                shrink[section] = limit / norm
        if shrink.keys() - {"statistics"} or distrusted:
            examples = min(examples, self._usual_examples or examples)
        why = _reason(shrink, update.examples, examples)
        return Verdict(examples, shrink, why, excess > 0, distrusted, excess > _ABSURD)

    def _credit(self, norm: float) -> float:
        """When all others have converged, their norms say little, and the model's own says more."""
        return _CREDIT * self._model_norm if norm <= _CREDIBLE * self._model_norm else 0

    def _has_a_goal(self) -> bool:
        """An honest site that differs keeps pulling one way, by how far off the model is."""
        now, before = self._update.sketch, self._own.sketch
        along = sum(a * b for a, b in zip(now, before, strict=False))
        is_steady = along > _STEADY * math.hypot(*now) * math.hypot(*before)
        norm, first = trained_norm(self._update.norms), trained_norm(self._own.first_norms)
        has_come_nearer = norm < _NEARER * self._own.peak_norm
        has_been_left_behind = first < _NEARER * norm < 2 * first  # any more would be a runaway
        return is_steady and (has_come_nearer or has_been_left_behind)

    def _widening(self, examples: int) -> float:
        """More data or more speed means more steps, which go up to that much further."""
        steps = _typical(peer.work.steps for peer in self._peers)
        more_data = examples / (self._usual_examples or examples)
        more_steps = self._update.work.steps / steps if steps else 1
        return min(max(1, more_data, more_steps), _MOST_WIDENING)

    def _is_distrusted(self) -> bool:
        """Whether a client of great weight drags the model away, and is no nearer its goal for it.

        Its count can be a lie that no single update shows. But an honest client's updates shrink as
        it gets its way, and grow only when everyone's do.
        """
        norm = trained_norm(self._update.norms)
        if self._own.distrusted_at:
            return norm > _SATISFIED * self._own.distrusted_at
        if len(self._peers) < 2 or self._update.examples <= self._usual_examples:
            return False
        pull = sum(peer.examples * trained_norm(peer.norms) for peer in self._peers)
        growth = median_low(self._growth(trained_norm(peer.norms), peer) for peer in self._peers)
        own_growth = self._growth(norm, self._own)
        is_dragging = self._update.examples * norm > pull / 2 and own_growth > _SATISFIED
        return is_dragging and growth > _TOLERANCE * max(1, own_growth)

    def _growth(self, norm: float, member: Member) -> float:
        first = max(trained_norm(member.first_norms), _SLIGHT * self._model_norm)
        return norm / first if first else 1


def _reason(shrink: Mapping[Section, float], claimed: int, examples: int) -> str:
    limits = [f"clipped to {100 * min(shrink.values()):.2g}% of its size"] if shrink else []
    if examples < claimed:
        limits.append(f"counted as {examples:,} examples, not {claimed:,}")
    return f"{' and '.join(limits)}, since it is far from the others'" if limits else ""


def _typical(values: Iterable[float]) -> float:
    """The median of the values above zero. Of two, it is the larger."""
    return median_high([value for value in values if value > 0] or [0])

"""Keeps one faulty client from wrecking the model, by comparing it with the others."""

from collections.abc import Iterable, Mapping
from itertools import islice

from trisafed.common.errors import Refused
from trisafed.server.rules.facts import Section, Update
from trisafed.server.rules.state import Member

_NORM_ALLOWED = 3  # times the others'; an update beyond it is shrunk
_NORM_ABSURD = 100  # times the allowed norm; an update beyond it is not counted
_NORM_WITHOUT_PEERS = 1e6  # allowed while there is nobody to compare with
_NORM_SUSPECT = 1e4  # a first round waits for others to compare such an update with
_EXAMPLES_ABSURD = 1000  # times the others'
_EXAMPLES_ALWAYS_BELIEVED = 10**7
_PEERS = 100  # enough for a quartile


def believed(examples: int, others: Iterable[int]) -> int:
    """A count that no site would have beside these others counts as theirs."""
    typical = int(_upper_quartile(others))
    is_absurd = typical and examples > max(_EXAMPLES_ABSURD * typical, _EXAMPLES_ALWAYS_BELIEVED)
    return typical if is_absurd else examples


def is_suspect(update: Update) -> bool:
    return any(norm > _NORM_SUSPECT for norm in _trained_norms(update).values())


def _trained_norms(update: Update) -> dict[Section, float]:
    # Statistics follow the scale of a site's data, which may honestly be far off.
    return {section: norm for section, norm in update.norms.items() if section != "statistics"}


class Guard:
    """The verdict on one update."""

    def __init__(self, update: Update, members: Mapping[str, Member]) -> None:
        others = (m for name, m in members.items() if m.updates and name != update.client)
        self._peers = list(islice(others, _PEERS))
        self._update = update
        counts = [peer.examples for peer in self._peers]
        self.examples = believed(update.examples, counts)
        # More data means more steps, which at a small learning rate go that much further.
        self._allowance = _NORM_ALLOWED * max(1, self.examples / (_upper_quartile(counts) or 1))

    def _excess(self, section: Section) -> float:
        # Peaks, since the others' steps dwindle as they converge, and new data needs large ones.
        typical = _upper_quartile(
            peer.peaks.get(section) or peer.norms.get(section, 0) for peer in self._peers
        )
        allowed = self._allowance * typical if typical else _NORM_WITHOUT_PEERS
        return self._update.norms[section] / allowed

    def is_absurd(self) -> bool:
        return any(self._excess(section) > _NORM_ABSURD for section in _trained_norms(self._update))

    def refuse_if_absurd(self) -> None:
        # A single peer may itself be the faulty one, and must not get to shut others out.
        if len(self._peers) != 1 and self.is_absurd():
            others = "other clients' updates" if self._peers else "any sane update"
            raise Refused(
                f"the update is over a hundred times as large as {others};"
                " check this client's learning rate and the scale of its data"
            )

    def shrink(self) -> dict[Section, float]:
        """The further an update goes beyond what is allowed, the less far it gets."""
        excesses = {section: self._excess(section) for section in self._update.norms}
        return {section: excess**-2 for section, excess in excesses.items() if excess > 1}


def _upper_quartile(values: Iterable[float]) -> float:
    """Of the values above zero. Of two, it is the larger."""
    ordered = sorted(value for value in values if value > 0)
    return ordered[len(ordered) * 3 // 4] if ordered else 0

"""Keeps one faulty client from wrecking the model, by comparing it with the others."""

import math
from collections.abc import Iterable, Mapping
from itertools import islice

from trisafed.common.errors import Refused
from trisafed.server.rules.facts import Section, Update
from trisafed.server.rules.state import Member

_NORM_ALLOWED = 3  # times the others'; an update beyond it is shrunk
_NORM_ABSURD = 100  # times the allowed norm; an update beyond it is not counted
_NORM_WITHOUT_PEERS = 1e6  # allowed while there is nobody to compare with
_EXAMPLES_ABSURD = 1000  # times the others'
_EXAMPLES_ALWAYS_BELIEVED = 100_000
_PEERS = 100  # enough for a quartile


class Guard:
    """The verdict on one update."""

    def __init__(self, update: Update, members: Mapping[str, Member]) -> None:
        others = (m for name, m in members.items() if m.updates and name != update.client)
        self._peers = list(islice(others, _PEERS))
        self._update = update
        typical = _upper_quartile(peer.examples for peer in self._peers) or 1
        absurd = max(_EXAMPLES_ABSURD * typical, _EXAMPLES_ALWAYS_BELIEVED)
        self.examples = int(typical) if update.examples > absurd else update.examples
        # More data means more steps, which go further.
        self._allowance = _NORM_ALLOWED * math.sqrt(max(1, self.examples / typical))

    def _excess(self, section: Section) -> float:
        # Peaks, since the others' steps dwindle as they converge, and new data needs large ones.
        typical = _upper_quartile(
            peer.peaks.get(section) or peer.norms.get(section, 0) for peer in self._peers
        )
        allowed = self._allowance * typical if typical else _NORM_WITHOUT_PEERS
        return self._update.norms[section] / allowed

    def is_absurd(self) -> bool:
        # Statistics follow the scale of a site's data, which may honestly be far off.
        trained = (section for section in self._update.norms if section != "statistics")
        return any(self._excess(section) > _NORM_ABSURD for section in trained)

    def refuse_if_absurd(self) -> None:
        # A single peer may itself be the faulty one, and must not get to shut others out.
        if len(self._peers) >= 2 and self.is_absurd():
            raise Refused(
                f"the update is over {_NORM_ALLOWED * _NORM_ABSURD} times as large as other"
                " clients'; check this client's learning rate and the scale of its data"
            )

    def shrink(self) -> dict[Section, float]:
        """The further an update goes beyond what is allowed, the less far it gets."""
        excesses = {section: self._excess(section) for section in self._update.norms}
        return {section: excess**-2 for section, excess in excesses.items() if excess > 1}


def _upper_quartile(values: Iterable[float]) -> float:
    """Of the values above zero. Of two, it is the larger."""
    ordered = sorted(value for value in values if value > 0)
    return ordered[len(ordered) * 3 // 4] if ordered else 0

"""Noticing a loop that trains something other than the model that the client was given."""

import logging
from dataclasses import dataclass

from trisafed.common.errors import TrisaFedError

log = logging.getLogger("trisafed")

_FIRST_TASKS = 3
_ADVICE = (
    "check that the loop, and its optimizer, train the very model that was given to Client and not"
    " a copy, and that a trainer which has run once runs again"
)


@dataclass
class ChangeWatch:
    has_changed: bool = False
    unchanged: float = 0  # tasks in a row

    def note(self, changed: bool, share: float) -> None:
        """`share`: how much of a whole task this was. A few batches may only gather gradients."""
        if changed:
            self.has_changed, self.unchanged = True, 0
            return
        before, self.unchanged = self.unchanged, self.unchanged + min(share, 1)
        if self.unchanged >= _FIRST_TASKS and not self.has_changed:
            raise TrisaFedError(f"none of this client's first tasks changed a weight; {_ADVICE}")
        if before < 1 <= self.unchanged:
            log.warning("this task changed no weight; %s", _ADVICE)

"""The privacy that a run has spent stays spent, whatever becomes of its files."""

from trisafed.common.errors import TrisaFedError
from trisafed.common.settings import Privacy
from trisafed.server.rules.privacy import epsilon_after


def private_rounds(privacy: Privacy, known: int, is_certain: bool, spent: float | None) -> int:
    """How many to charge. `spent` is the operator's word for the last ε, as the log rounds it."""
    if not privacy.epsilon:
        return known
    if spent is None:
        if is_certain:
            return known
        raise TrisaFedError(
            f"this run is private, and had spent ε={epsilon_after(known, privacy):.3g} where it"
            " would go on from. The folder does not show how much it spent later. Give --spent"
            " EPSILON, with the last ε that its log or `status` showed"
        )

    def shown(rounds: int) -> float:
        return float(f"{epsilon_after(rounds, privacy):.3g}")

    # Several counts can round to the same ε, so it takes the highest.
    while epsilon_after(known + 1, privacy) <= privacy.epsilon and (
        shown(known) < spent or shown(known + 1) <= spent
    ):
        known += 1
    return known

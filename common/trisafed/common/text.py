"""Numbers as people read them."""

from collections.abc import Mapping, Sequence


def byte_count(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def metric_list(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{key} {value:.4g}" for key, value in sorted(metrics.items()))


def spreadsheet_text(cell: object) -> object:
    """Names come from other sites, and a spreadsheet must not run them as formulas."""
    if not isinstance(cell, str) or cell[1:].isdecimal():
        return cell
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def listed(names: Sequence[str], most: int = 5) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")

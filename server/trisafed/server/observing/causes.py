"""Who and what is holding the open round up, in words."""

from collections.abc import Sequence

from trisafed.common.text import listed
from trisafed.server.observing.record import Json, Record
from trisafed.server.rules.facts import PAUSED


def is_paused(record: Record) -> bool:
    return record.awaiting == PAUSED


def _owing(record: Record) -> list[Json]:
    """The clients that have no update in the open round."""
    return [client for client in record.clients if (client["last_round"] or 0) <= record.round]


def is_blocked(record: Record) -> bool:
    """Whether the clients that answer are too few to close the round."""
    if not _is_training(record):
        return False
    waits = record.setting("schedule.synchronous") and not record.setting("schedule.round_seconds")
    if waits and any(client["state"] == "silent" for client in record.clients):
        return True
    lost = sum(client["state"] in ("silent", "gone") for client in _owing(record))
    return bool(len(record.clients) - lost < record.setting("schedule.quorum"))


def causes(record: Record) -> list[str]:
    found = _hold_ups(record) if _is_training(record) else []
    found += (record.ended or {}).get("caveats", ())
    if (target := record.last.get("restores")) is not None:
        found.append(f"Round {record.round:,} went back to round {target:,}.")
    return found


def _hold_ups(record: Record) -> list[str]:
    owing, quorum = _owing(record), record.setting("schedule.quorum")
    sent = len(record.clients) - len(owing)
    by_state: dict[str, list[Json]] = {}
    for client in record.clients:
        by_state.setdefault(client["state"], []).append(client)
    found = []
    if 0 < sent < quorum or (quorum > 1 and is_blocked(record)):
        found.append(
            f"Round {record.round + 1} lacks its quorum: {sent} of {quorum} clients have sent an"
            " update (schedule.quorum)."
        )
    if silent := by_state.get("silent"):
        found.append(
            f"{_are(silent)} silent: connected, but not answering, so frozen or cut off. The server"
            f" drops such a client within {record.setting('limits.silence_seconds'):g} s."
        )
    if late := by_state.get("late"):
        longest = record.now - min(client["task_since"] for client in late)
        found.append(
            f"{_are(late)} late: {'up to ' * (len(late) > 1)}{longest:.0f} s on one task, over"
            " three times the fleet's usual."
        )
    gone = [client for client in owing if client["state"] == "gone"]
    if gone and is_blocked(record):
        gone.sort(key=lambda client: -client.get("since", 0))
        error = gone[0]["error"] if len(gone) == 1 else None
        found.append(f"{_are(gone)} gone." + (f" Its last error: {error}." if error else ""))
    return found


def _is_training(record: Record) -> bool:
    started = record.began is not None
    return record.running and started and not record.ended and not is_paused(record)


def _are(clients: Sequence[Json]) -> str:
    names = listed([client["name"] for client in clients])
    return f"{names} {'is' if len(clients) == 1 else 'are'}"

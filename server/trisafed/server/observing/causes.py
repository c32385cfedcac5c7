"""Who and what is holding the run up, or is missing from its result, in words."""

from collections import Counter
from collections.abc import Iterator, Sequence

from trisafed.common.text import listed
from trisafed.server.observing.record import Json, Record
from trisafed.server.rules.facts import PAUSED

NEW_RUN = "Another train.lr takes a new run, with another --state."
_SKIPS = 2  # in a row, from which a client is not counted on


def is_paused(record: Record) -> bool:
    return record.awaiting == PAUSED


def _owing(record: Record) -> list[Json]:
    """The clients that have no update in the open round."""
    return [client for client in record.clients if (client["last_round"] or 0) <= record.round]


def _hindrance(client: Json) -> str | None:
    """Why no update is to be expected of it."""
    if client["state"] in ("silent", "gone"):
        return str(client["state"])
    if client["refused"]:
        return "refused"
    if client["examples"] == 0:
        return "empty"
    return "skipping" if client["failures"] >= _SKIPS else None


def is_blocked(record: Record) -> bool:
    """Whether the clients whose updates can be expected are too few to close the round."""
    if not _is_training(record):
        return False
    waits = record.setting("schedule.synchronous") and not record.setting("schedule.round_seconds")
    if waits and any(client["state"] == "silent" for client in record.clients):
        return True
    lost = sum(bool(_hindrance(client)) for client in _owing(record))
    return bool(len(record.clients) - lost < record.setting("schedule.quorum"))


def causes(record: Record) -> list[str]:
    found = [*_hold_ups(record), *_faults(record)] if _is_training(record) else []
    found += (record.ended or {}).get("caveats", ())
    if record.has_declined and record.best and not record.ended:
        found.append(
            f"If the run ended now, it would deliver the model of round {record.best['round']:,},"
            " whose scores are clearly better than the latest."
        )
    if (target := record.last.get("restores")) is not None:
        found.append(f"Round {record.round:,} went back to round {target:,}.")
    score = record.latest_scores["clients"] or {}
    for metric, names in score.get("unusable", {}).items():
        found.append(
            f"The score of round {score['round']:,} leaves out the {metric} of {listed(names)},"
            " which was NaN or infinite."
        )
    return found


def describe_silence(seconds: float) -> str:
    return (
        f"The server has shown no sign of life for {seconds:,.0f} s. It is frozen, or busy with a"
        " large model, or cannot write to its disk."
    )


def _hold_ups(record: Record) -> Iterator[str]:
    owing, quorum, blocked = _owing(record), record.setting("schedule.quorum"), is_blocked(record)
    sent = len(record.clients) - len(owing)
    if 0 < sent < quorum or (quorum > 1 and blocked):
        yield (
            f"Round {record.round + 1} lacks its quorum: {sent} of {quorum} clients have sent an"
            " update (schedule.quorum)."
        )
    if silent := [client for client in record.clients if client["state"] == "silent"]:
        yield (
            f"{_are(silent)} silent: connected, but not answering, so frozen or cut off. The server"
            f" drops such a client within {record.setting('limits.silence_seconds'):g} s."
        )
    if late := [client for client in record.clients if client["state"] == "late"]:
        longest = record.now - min(client["task_since"] for client in late)
        yield (
            f"{_are(late)} late: {'up to ' * (len(late) > 1)}{longest:.0f} s on one task, over"
            " three times the fleet's usual."
        )
    if not blocked:
        return
    if gone := _hindered(owing, "gone"):
        gone.sort(key=lambda client: -client.get("since", 0))
        error = gone[0]["error"] if len(gone) == 1 and not gone[0]["recovered"] else None
        yield f"{_are(gone)} gone." + (f" Its last error: {error}." if error else "")
    if empty := _hindered(owing, "empty"):
        yield f"{_are(empty)} without data."
    if skipping := _hindered(owing, "skipping"):
        yield f"{_are(skipping)} skipping every task."


def _faults(record: Record) -> Iterator[str]:
    if refused := _hindered(record.clients, "refused"):
        yield f"The last update of {_names(refused)} was refused{_commonest(refused, 'error')}."
        if is_blocked(record):
            yield f"A site can mend its data or its own loop, and join again. {NEW_RUN}"
    taking_part = [client for client in record.clients if not _hindrance(client)]
    if limited := [client for client in taking_part if client["limited"]]:
        how = _commonest(limited, "limited")
        yield f"The guard limited the last update of {_names(limited)}{how}."
    if idle := [client for client in taking_part if client["stood_still"]]:
        yield f"The last update of {_names(idle)} changed no weight."


def _hindered(clients: Sequence[Json], how: str) -> list[Json]:
    return [client for client in clients if _hindrance(client) == how]


def _commonest(clients: Sequence[Json], key: str) -> str:
    reasons = Counter(client[key] for client in clients if client[key])
    for reason, count in reasons.most_common(1):
        return f": {reason}" if count == len(clients) else f". For one: {reason}"
    return ""


def _is_training(record: Record) -> bool:
    started = record.began is not None
    return record.running and started and not record.ended and not is_paused(record)


def _names(clients: Sequence[Json]) -> str:
    return listed([client["name"] for client in clients])


def _are(clients: Sequence[Json]) -> str:
    return f"{_names(clients)} {'is' if len(clients) == 1 else 'are'}"

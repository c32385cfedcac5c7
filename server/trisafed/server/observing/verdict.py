"""How a run stands, in a word and a sentence."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from trisafed.server.observing.causes import causes, is_blocked, is_paused
from trisafed.server.observing.history import History
from trisafed.server.observing.leads import leads
from trisafed.server.observing.measures import measures
from trisafed.server.observing.record import Json, Record

_RECENT_ROUNDS = 50
_OVERDUE = 10  # times as long as the longest of the recent rounds, and at least so many seconds
_TITLES = {
    1: ("good", "Improving"),
    0: ("warning", "Not improving"),
    -1: ("bad", "Getting worse"),
}


@dataclass(frozen=True)
class Verdict:
    tone: str  # good, warning, bad or neutral
    title: str
    detail: str
    reasons: list[str] = field(default_factory=list)


def judge(record: Record, history: History) -> Verdict:
    verdict = _finished(record) if record.ended else _unfinished(record, history)
    return replace(verdict, reasons=list(dict.fromkeys(causes(record) + verdict.reasons)))


def _finished(record: Record) -> Verdict:
    assert record.ended
    delivered, best = record.deployed, record.best
    detail = f"The delivered model is that of round {delivered:,}"
    if delivered < record.round:
        detail += f" of {record.round:,}"
    main = next(iter(measures(record)), None)
    if not main or main.source == "training" or main.round is None:
        detail += ". It has not been scored."
    elif main.round == delivered:
        detail += f", with {main.in_words()}."
    else:
        detail += f". It has not been scored, but round {main.round:,} had {main.in_words()}."
    reasons = []
    if best and best["round"] != delivered:
        reasons = [
            f"`trisafed export --best` gives the best-scored one, of round {best['round']:,}."
        ]
    tone = "warning" if record.ended.get("caveats") else "neutral"
    return Verdict(
        tone, "Finished", f"{detail} The run is over: {record.ended['reason']}.", reasons
    )


def _unfinished(record: Record, history: History) -> Verdict:
    recent = record.rounds_back_from(record.round, _RECENT_ROUNDS)
    progress = _progress(record, history, recent)
    if not record.running:
        detail = f"Start the server on this folder to resume. {progress.detail}"
        return Verdict("neutral", "Stopped", detail, progress.reasons)
    if is_paused(record):
        detail = f"`trisafed resume --state DIR` continues the run. {progress.detail}"
        return Verdict("neutral", "Paused", detail, progress.reasons)
    if record.began is None:
        return Verdict("neutral", "Not started", "No client has had a task yet.")
    return _held_up(record, recent) or progress


def _held_up(record: Record, recent: Sequence[Json]) -> Verdict | None:
    waited = record.seconds - record.last.get("seconds", 0)
    closes = [closed["seconds"] for closed in recent] + [0] * (len(recent) == record.round)
    longest = max((a - b for a, b in pairwise(closes)), default=float("inf"))
    is_overdue, blocked = waited > _OVERDUE * max(1, longest), is_blocked(record)
    detail = f"Round {record.round + 1:,} has been open for {waited:,.0f} s."
    if blocked and record.is_expecting and not record.silence:
        return Verdict("neutral", "Resuming", "The server has restarted, and expects its clients.")
    states = {client["state"] for client in record.clients}
    is_at_work = not (blocked or record.silence) and states & {"training", "uploading", "late"}
    if is_overdue and is_at_work:
        return Verdict("warning", "Waiting", detail)
    return Verdict("bad", "Stalled", detail) if blocked or is_overdue else None


def _progress(record: Record, history: History, recent: Sequence[Json]) -> Verdict:
    if not history.is_complete:
        return Verdict("neutral", "Reading the history", f"{history.round:,} rounds so far.")
    notes = []
    if (rollback := record.rollback) and rollback["round"] >= recent[-1]["round"]:
        notes = ["Round {round:,} went back to round {restores:,}.".format(**rollback)]
        recent = [closed for closed in recent if closed["round"] > rollback["round"]]
    if not (found := [m for m in measures(record) if m.sign or m.question]):
        return _unmeasured(record, notes)
    if (main := found[0]).question:
        detail = f"The scores cannot be judged: {main.question}. A restart takes the new setting."
        return Verdict("neutral", "Not judged", detail, notes)
    if main.round is not None and main.value is None:
        detail = f"{main.label} of round {main.round:,} is NaN or infinite."
        return Verdict(*_TITLES[-1], detail, notes + leads(record, recent, True, False))
    # Until there are scores enough, what clients report of their training says more.
    readings = {m: r for m in found if m.sign and (r := history.reading(m.source, m.name))}
    if not readings:
        detail = "No score has come since the roll-back."
        if main.value is not None:
            detail = f"{main.label} is {main.written(main.value)}."
        return Verdict("neutral", "Too early to tell", detail, notes)
    judged, reading = next(iter(readings.items()))
    before, after = judged.written(reading.before), judged.written(reading.after)
    change = f"has gone from about {before} to" if reading.direction else "has stayed near"
    detail = f"{judged.label} {change} {after} since round {reading.since:,}."
    if reading.direction < 1:
        is_fitting = any(m.source == "training" and r.direction > 0 for m, r in readings.items())
        notes += leads(record, recent, reading.direction < 0, is_fitting)
    return Verdict(*_TITLES[reading.direction], detail, notes)


def _unmeasured(record: Record, notes: list[str]) -> Verdict:
    if not record.round:
        return Verdict("neutral", "Too early to tell", "No round has closed yet.")
    if record.expects_scores:
        return Verdict("neutral", "Too early to tell", "No score has come yet.", notes)
    advice = "Start the server again with --eval-data"
    if not record.setting("privacy.epsilon"):  # a private run asks no client for a score
        advice += ", or the clients with `evaluate`"
    return Verdict("neutral", "Not measured", f"No model has been scored yet. {advice}.", notes)

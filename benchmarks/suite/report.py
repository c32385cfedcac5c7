"""The table of scores, and which of its differences are beyond the seeds' spread."""

from statistics import fmean, stdev

from benchmarks.suite.methods import DEFAULT, RIVALS
from trisafed.simulator.comparison import spread


def lead(scores, others, sign):
    """1 if ahead by more than the two standard deviations together, -1 if so far behind, or 0.

    A method with an unusable model is behind one without. One seed has no spread.
    """
    if None in scores or None in others:
        return (None in others) - (None in scores)
    gap = sign * (fmean(scores) - fmean(others))
    noise = sum(stdev(values) for values in (scores, others) if len(values) > 1)
    return (gap > noise) - (gap < -noise)


def _behind_rivals(scores, sign):
    rivals = [scores[name] for name in RIVALS if name in scores and None not in scores[name]]
    if not rivals:
        return {}
    best = max(rivals, key=lambda values: sign * fmean(values))
    defaults = [name for name in scores if name.partition(",")[0] == DEFAULT]
    return {name: "behind" for name in defaults if lead(scores[name], best, sign) < 0}


def _against(scores, sign, reference):
    leads = {name: lead(values, scores[reference], sign) for name, values in scores.items()}
    return {name: "better" if ahead > 0 else "worse" for name, ahead in leads.items() if ahead}


def table(benchmarks, scores, against=None):
    """In Markdown. `scores` go by problem, then by method, then by seed."""
    methods = list(scores[benchmarks[0].name])
    rows = [["problem", "half", "metric", *methods], ["---"] * (3 + len(methods))]
    for benchmark in benchmarks:
        own, metric = scores[benchmark.name], benchmark.metric
        marks = _against(own, metric.sign, against) if against else _behind_rivals(own, metric.sign)
        cells = [
            spread(own[name], metric.digits) + (f" **{marks[name]}**" if name in marks else "")
            for name in methods
        ]
        title = f"{metric.name} {'↑' if metric.sign > 0 else '↓'}"
        rows.append([benchmark.name, benchmark.half, title, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)

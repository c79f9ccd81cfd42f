"""Which runs really changed speed or memory, and by how much? The answer of `tokenpace history`."""

import shlex
from collections.abc import Sequence
from math import ceil, log

from tokenpace.history.changes import LEAST_RUNS
from tokenpace.history.schema import Change, History, OddRun
from tokenpace.history.snapshot import MEMORY
from tokenpace.history.words import Names, amount, fact_changes, from_to, series_key, size_of
from tokenpace.metrics.table import METRICS
from tokenpace.report.document import Paragraph, Section
from tokenpace.summary.sentences import counted, listed, upper_first

_MOST_EVENTS = 5
# A change in the first of these says nothing new where one of the others changed too.
_IMPLIED_BY = {
    "output_tps": {"prefill_tps", "decode_tps", "ttft_ms", "tpot_ms"},
    "prefill_tps": {"ttft_ms"},
    "decode_tps": {"tpot_ms"},
}


def answer(history: History, names: Names, details: bool) -> Section:
    if all(trend["drift"] is None for trend in history["trends"]):
        return _too_few(history, names)
    events: dict[tuple[int, str], list[Change]] = {}
    for change in history["changes"]:
        events.setdefault((change["run"], change["kind"]), []).append(change)
    section = _latest_run(history, names)
    if not events:
        return section + _no_change(history, is_lead=not section)
    newest_first = [events[key] for key in sorted(events, reverse=True)]
    shown = newest_first if details else newest_first[:_MOST_EVENTS]
    section += [paragraph for changes in shown for paragraph in _event(changes, history, names)]
    if hidden := len(events) - len(shown):
        section.append(Paragraph(f"Add --details for {counted(hidden, 'earlier change')}."))
    return section


def _too_few(history: History, names: Names) -> Section:
    most = max(len(trend["runs"]) for trend in history["trends"])
    lead = f"Too few runs to tell a change from drift: that takes {LEAST_RUNS} of a row, and the most here is {most}."
    section: Section = [Paragraph(lead, "title")]
    if most > 1:
        trend = max(history["trends"], key=lambda one: abs(log(one["values"][-1] / one["values"][0])))
        moved = from_to(trend["metric"], trend["values"][0], trend["values"][-1])
        files = shlex.join(history["runs"][trend["runs"][place] - 1]["file"] for place in (0, -1))
        what = METRICS[trend["metric"]].label + names.where(trend)
        section.append(Paragraph(f"The largest move from first run to last is in {what}: {moved}."))
        section.append(Paragraph(f"To judge those two with an assumed drift: tokenpace compare {files}"))
    return section


def _no_change(history: History, is_lead: bool) -> Section:
    runs = counted(len(history["runs"]), "run")
    judged = [trend for trend in history["trends"] if trend["detectable"]]
    has_memory = any(trend["metric"] == MEMORY for trend in judged)
    lead = f"No lasting change in {'speed or memory' if has_memory else 'speed'} shows in {runs}."
    speeds = [trend for trend in judged if trend["metric"] != MEMORY] or judged
    drifts = sorted(trend["drift"] or 0 for trend in speeds)
    drift = " to ".join(dict.fromkeys(f"{one:.1%}" for one in (drifts[0], drifts[-1])))
    blind_spot = ceil(100 * max(trend["detectable"] or 0 for trend in speeds))
    limits = f"A step of {blind_spot}% halfway through would have shown; a smaller or later one may not."
    if blind_spot > 100:
        limits = "With so much, even a doubling may not have shown. Check that these runs measure the same thing."
    return [
        Paragraph(lead, "title" if is_lead else "plain"),
        Paragraph(f"Speed drifts by {drift} from run to run. {limits}"),
    ]


def _latest_run(history: History, names: Names) -> Section:
    """Say so if the latest run stands out. One run cannot make a change, but it is what a user most wants to know."""
    latest = len(history["runs"])
    odd = [one for one in history["odd_runs"] if one["run"] == latest]
    if not odd:
        return []

    def is_better(one: OddRun) -> bool:
        return (one["value"] < one["level"]) == METRICS[one["metric"]].lower_is_better

    furthest: dict[tuple[str, bool], OddRun] = {}
    for one in sorted(odd, key=lambda one: (is_better(one), -abs(log(one["value"] / one["level"])))):
        if not _IMPLIED_BY.get(one["metric"], set()) & {other["metric"] for other in odd}:
            furthest.setdefault((one["metric"], is_better(one)), one)
    clauses = [
        f"{METRICS[one['metric']].label} {amount(one['metric'], one['value'])} against the usual "
        f"{amount(one['metric'], one['level'])}{names.where(one)}"
        for one in furthest.values()
    ]
    named = {names.where(one) for one in furthest.values()}
    others = [one for one in odd if names.where(one) not in named]
    rest = f"It stands out too for {names.rows(others)}. " if others else ""
    how = _direction([(one["metric"], is_better(one)) for one in odd])
    return [
        Paragraph(f"Unconfirmed: {how} in the latest run, {names.dated_run(latest)}: {'; '.join(clauses)}.", "title"),
        Paragraph(f"{rest}That is far outside the drift, but one run can be an accident: run it again."),
    ]


def _direction(moves: Sequence[tuple[str, bool]]) -> str:
    """Sum up some metrics, each with whether it got better, as in "slower and more memory"."""
    words = {
        (False, False): "slower",
        (False, True): "faster",
        (True, False): "more memory",
        (True, True): "less memory",
    }
    found = {(metric == MEMORY, is_better) for metric, is_better in moves}
    return listed(word for kind, word in words.items() if kind in found).replace(
        "slower and faster", "partly slower and partly faster"
    )


def _speedup(change: Change) -> float:
    return change["speedup"]["value"] or 1


def _event(changes: list[Change], history: History, names: Names) -> Section:
    """The changes at one run: the largest in each metric, then what else changed there."""
    keys = {series_key(change) for change in changes}
    groups: dict[tuple[str, bool], list[Change]] = {}
    for change in sorted(changes, key=lambda change: -abs(log(_speedup(change)))):
        if not any((*series_key(change)[:2], other) in keys for other in _IMPLIED_BY.get(change["metric"], ())):
            groups.setdefault((change["metric"], _speedup(change) > 1), []).append(change)
    clauses, sentences = [], []
    for (metric, _), (largest, *others) in groups.items():
        label = METRICS[metric].label
        clauses.append(f"{label} {size_of(largest)}{names.where(largest)}")
        rest = f", and changed too for {names.rows(others)}" if others else ""
        sentences.append(
            f"{upper_first(label)} went from {from_to(metric, largest['before'], largest['after'])}{rest}."
        )
    when = f"little by little up to {names.dated_run(changes[0]['run'])}"
    if changes[0]["kind"] == "step":
        when = f"at {names.dated_run(changes[0]['run'])}"
        sentences.append(_circumstances(changes, history, names))
    lead = f"{upper_first(_direction(list(groups)))} {when}: {'; '.join(clauses)}."
    return [Paragraph(lead, "title"), Paragraph(" ".join(sentences))]


def _circumstances(changes: list[Change], history: History, names: Names) -> str:
    """Where to look for the cause of a step: its commits, and what changed in the environment."""
    surest = min(changes, key=lambda change: change["latest_run"] - change["earliest_run"])
    first, last = surest["earliest_run"], surest["latest_run"]
    runs = next(trend["runs"] for trend in history["trends"] if series_key(trend) == series_key(surest))
    old, new = (history["runs"][number - 1]["commit"] for number in (runs[runs.index(first) - 1], last))
    sentences = [f"It may have begun at any run from {names.run(first)} to {names.run(last)}."] if first < last else []
    if old and new:
        sentences.append(f"Commits: {old}..{new}." if old != new else f"The commit stayed {new}.")
    beside = [fact for change in changes for fact in change["environment"]]
    facts = fact_changes(sorted(beside, key=lambda fact: fact["run"]))
    sentences.append(f"Also changed: {listed(facts)}." if facts else "The recorded environment was the same.")
    return " ".join(sentences)

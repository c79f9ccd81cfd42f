"""The report of a tune: the answer, the ranking with why each candidate lost, and the recipe."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tokenpace.metrics.table import METRICS
from tokenpace.report import tables
from tokenpace.report.answers import cost
from tokenpace.report.answers.speed import value
from tokenpace.report.answers.tradeoffs import clear_phases
from tokenpace.report.document import Paragraph, Section, Table, column
from tokenpace.report.heading import heading, short_heading
from tokenpace.report.numbers import NOTHING, rough, size, two_digits, with_interval
from tokenpace.summary import prices
from tokenpace.summary.quality import kl_text, nats
from tokenpace.summary.schema import Figures, with_speedups
from tokenpace.summary.schema.tuning import STOPPED_FIRST, Candidate, Tuning
from tokenpace.summary.sentences import is_vague, listed, ratio

_LONGEST_REASON = 110  # characters in the table; --details has the whole
_MIGHT_HAVE_WON = {"close", "failed", "timeout", "unscored", "unfinished", "incomparable"}
_LIMITS = {"quality", "memory", "unscored"}  # the outcomes of a candidate that a limit ruled out
_CLEARLY_AHEAD = 1.05
_COSTLY_SCORING = 0.25  # of the budget
_MORE_TIME = "--resume with a higher --budget"


def layout(figures: Figures, details: bool) -> list[Section]:
    """Return the report's sections, or none if these figures compare the files of several tunes."""
    if not (tuning := figures.get("tuning")):
        return []
    return [
        _heading(figures, details),
        _answer(figures, tuning),
        _ranking(tuning, details),
        _recipe(tuning),
        [Paragraph(f"Left out {one['name']}: {one['reason']}", "quiet") for one in tuning["left_out"]],
    ]


def _heading(figures: Figures, details: bool) -> Section:
    """Head the report with the baseline's model alone, since the files that tune makes are all of that one."""
    variants = figures["variants"]
    model = {key: value for key, value in variants[0]["settings"].items() if key == "model"}
    renamed = figures.copy()
    renamed["variants"] = [one.copy() for one in variants]
    for one in renamed["variants"]:
        one["settings"] = one["settings"] | model
    return heading(renamed) if details else short_heading(renamed)


def _named(tuning: Tuning, name: str) -> Candidate:
    return next(one for one in tuning["candidates"] if one["name"] == name)


def _answer(figures: Figures, tuning: Tuning) -> Section:
    if not tuning["best"] and any(warning["code"] == "incomplete" for warning in figures["warnings"]):
        return [Paragraph("No answer yet: the race was stopped, and any leader's figure is likely too good.", "bad")]
    if not (best := tuning["best"]):
        return [Paragraph(_why_no_answer(tuning), "bad"), *_what_was_passed_over(tuning)]
    sentences = [_figures_of(figures, tuning, _named(tuning, best))]
    if best == tuning["baseline"]:
        title, more = _baseline_stands(tuning)
    else:
        title, more = _winner(tuning, best)
        sentences += _slower_phase(figures, tuning)
    return [Paragraph(title, "title"), Paragraph(" ".join([*sentences, *more])), *_what_was_passed_over(tuning)]


def _winner(tuning: Tuning, best: str) -> tuple[str, list[str]]:
    baseline, speedup, label = _named(tuning, tuning["baseline"]), tuning["speedup"], METRICS[tuning["goal"]].label
    is_known = speedup is not None and not is_vague(speedup)
    speed = f", {label} {ratio(speedup, 'as fast as the baseline')}" if speedup and is_known else ""
    more = [] if is_known else [f"There was no time to measure its speedup: {_MORE_TIME}."]
    title = "Best of those tried" if _ran_out(tuning) else "Best"
    if baseline["outcome"] != "memory":
        return f"{title}: {best}{speed}.", more
    over = f"The baseline, {baseline['name']}, is over --max-memory, at {size(baseline['peak_memory_bytes'])}."
    return f"{title} within {size(tuning['max_memory_bytes'])}: {best}{speed}.", [over, *more]


def _slower_phase(figures: Figures, tuning: Tuning) -> list[str]:
    """Name any phase in which the winner is slower than the baseline, though it is faster by the goal."""
    slower = clear_phases(with_speedups(figures), ["slower"], set()) if tuning["verdict"] == "faster" else []
    return [f"But it has {listed(slower)}, so other lengths may have another winner."] if slower else []


def _baseline_stands(tuning: Tuning) -> tuple[str, list[str]]:
    baseline, finalist = tuning["baseline"], tuning["finalist"]
    outcomes = {one["outcome"] for one in tuning["candidates"] if one["name"] != finalist}
    is_open = tuning["verdict"] == "unclear" or _ran_out(tuning) or bool(outcomes & _MIGHT_HAVE_WON)
    title = f"Nothing {'was shown to beat' if is_open else 'beats'} the baseline, {baseline}."
    if not finalist:
        return title, []
    if (closest := _named(tuning, finalist))["outcome"] == "incomparable":
        return title, [f"{finalist} cannot be compared with it, as {closest['reason']}: add --ignore-eos."]
    speedup = closest["speedup"]
    if not speedup or is_vague(speedup):
        return title, [f"{finalist} may be faster, but had too few fresh trials to tell: {_MORE_TIME}."]
    advice = [f"To settle that, {_MORE_TIME} and --max-time."] if tuning["verdict"] == "unclear" else []
    return title, [f"The closest was {finalist}, at {ratio(speedup, 'its speed')}.", *advice]


def _figures_of(figures: Figures, tuning: Tuning, best: Candidate) -> str:
    """The best candidate's own speed, memory, quality and cost."""
    rows = (row for row in figures["rows"] if row["variant"] == best["name"] and row["trials"])
    metric, row = METRICS[tuning["goal"]], next(rows, None)
    facts = [f"{metric.label} {with_interval(row['metrics'][metric.name], metric.unit)}"] if row else []
    if best["peak_memory_bytes"]:
        gpu = row and row["memory_kind"] == "host_rss"
        facts.append(f"{'at least ' if gpu else ''}{size(best['peak_memory_bytes'])} of memory")
    if best["kl"] and best["name"] != tuning["baseline"]:
        facts.append(f"a KL from the baseline of {kl_text(best['kl'])}")
    sentences = [f"It has {listed(facts)}."] if facts else []
    if not best["kl"] and best["name"] != tuning["baseline"]:
        sentences.append("Its quality was not checked.")
    if row and value(row, prices.METRIC):
        # A final spends its time on the speedup, and leaves the row only a few whole trials.
        sentences.append(f"A million generated tokens cost {cost.of_row(row, is_rough=True)}.")
    return " ".join(sentences)


def _why_no_answer(tuning: Tuning) -> str:
    baseline = _named(tuning, tuning["baseline"])
    if baseline["outcome"] in ("failed", "timeout"):
        return f"No answer: speed and quality are measured against the baseline, which failed: {baseline['reason']}"
    if baseline["outcome"] == "unscored":
        return f"No answer: the baseline has {baseline['reason']}. Pass --retry-failed, or retune with --max-kl none."
    if baseline["outcome"] == "untried":
        return f"No answer: the baseline was not measured in time. Give it more: {_MORE_TIME}."
    if all(one["outcome"] == "untried" for one in tuning["candidates"] if one is not baseline):
        return f"No answer: only the baseline was tried. Give it more time: {_MORE_TIME}."
    if any(one["outcome"] == "unfinished" for one in tuning["candidates"]):
        return "No answer yet: the race did not end, and its leader's figure is likely too good."
    return f"No candidate {'that was tried ' * _ran_out(tuning)}was shown to be within the limits."


def _ran_out(tuning: Tuning) -> bool:
    return any(one["outcome"] == "untried" and not one["held_back_by"] for one in tuning["candidates"])


def _what_was_passed_over(tuning: Tuning) -> Section:
    """Name the fastest candidate that a limit ruled out, if its row shows it clearly ahead."""

    def speed(one: Candidate) -> float:
        return (one["speedup"] and one["speedup"]["value"]) or 0

    candidates = tuning["candidates"]
    barred = [one for one in candidates if one["outcome"] in _LIMITS and one["name"] != tuning["baseline"]]
    rivals = [_named(tuning, tuning["best"])] if tuning["best"] else [one for one in candidates if one not in barred]
    fastest, to_beat = max(barred, key=speed, default=None), max(map(speed, rivals))
    if not (fastest and to_beat) or two_digits(speed(fastest)) <= _CLEARLY_AHEAD * to_beat:
        return []
    costs = {
        "quality": f"its KL is {nats(fastest['kl'] and fastest['kl']['value'])}",
        "memory": f"it takes {size(fastest['peak_memory_bytes'])}",
        "unscored": "it has no quality score. A new tune with --max-kl none would let it win",
    }
    looks = "looked faster" if tuning["best"] else "looked the fastest"
    return [Paragraph(f"{fastest['name']} {looks}, but {costs[fastest['outcome']]}.")]


def _ranking(tuning: Tuning, details: bool) -> Section:
    untried = [one for one in tuning["candidates"] if one["outcome"] == "untried"]
    shown = [one for one in tuning["candidates"] if details or one not in untried]
    columns = [
        column("candidate", shown, lambda one: one["name"], is_text=True),
        column(f"{METRICS[tuning['goal']].label}\nspeedup", shown, lambda one: speedup_text(one, tuning)),
        column("peak\nmemory", shown, lambda one: size(one["peak_memory_bytes"])),
        *tables.memory_kinds(shown),
        column("KL\nnats", shown, lambda one: nats(one["kl"] and one["kl"]["value"])),
        column("why it lost", shown, lambda one: _reason(one, details), is_text=True),
    ]
    if details:
        columns.insert(-1, replace(column("race\ntrials", shown, lambda one: one["race_trials"]), is_spare=True))
    table = [Table([columns[0], *tables.filled(columns[1:-1]), columns[-1]])] if shown else []
    return [*table, Paragraph(" ".join([*_legend(tuning), *_untried(untried), *_remedies(tuning)]), "quiet")]


def speedup_text(candidate: Candidate, tuning: Tuning) -> str:
    speedup = candidate["speedup"]
    if not speedup:
        return NOTHING
    if candidate["name"] == tuning["baseline"]:
        return "baseline"
    return ratio(speedup) if candidate["fresh"] else f"{rough(speedup['value'])}x"


def _reason(candidate: Candidate, details: bool) -> str:
    reason = candidate["reason"] or ""
    return reason if details or len(reason) <= _LONGEST_REASON else f"{reason[: _LONGEST_REASON - 3]}..."


def _legend(tuning: Tuning) -> list[str]:
    limits = [f"a KL of {tuning['max_kl']:g}"] if tuning["max_kl"] is not None else []
    limits += [size(tuning["max_memory_bytes"])] if tuning["max_memory_bytes"] else []
    fresh = any(one["fresh"] for one in tuning["candidates"])
    return [
        *([f"Limits: {listed(limits)}."] if limits else []),
        *(["The speedup with a 95% interval is from fresh trials, made after the race."] if fresh else []),
        "Those with ~ are from the race, and are rough. Memory is the highest of any trial.",
        f"It took {tuning['spent_s']:,.0f} s of {tuning['budget_s']:,.0f}.",
    ]


def _untried(untried: Sequence[Candidate]) -> list[str]:
    counts = Counter(bool(one["held_back_by"]) for one in untried)
    built = [f"{counts[True]:,} that build on a loser"] if counts[True] else []
    was_stopped = any(one["reason"] == STOPPED_FIRST for one in untried)
    why = f"as {STOPPED_FIRST}" if was_stopped else f"for lack of time ({_MORE_TIME})"
    late = [f"{counts[False]:,} {why}"] if counts[False] else []
    return [f"Not tried: {' and '.join(late + built)}."] if untried else []


def _remedies(tuning: Tuning) -> list[str]:
    remedies = []
    if _ran_out(tuning) and tuning["scoring_s"] > _COSTLY_SCORING * tuning["budget_s"]:
        remedies.append(f"Scoring took {tuning['scoring_s']:,.0f} s: a short --quality FILE or --max-kl none saves it.")
    if any(one["outcome"] == "timeout" for one in tuning["candidates"]):
        remedies.append("To give those that were stopped longer, pass --retry-failed and a higher --budget.")
    return remedies


def _recipe(tuning: Tuning) -> Section:
    if not tuning["recipe"]:
        return []
    notes = (Paragraph(note, "quiet") for note in tuning["recipe_notes"])
    return [Paragraph("To run it:", "title"), Paragraph(tuning["recipe"], "code"), *notes]

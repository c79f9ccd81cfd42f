"""Did it get slower? The answer of `tokenpace compare`."""

from collections.abc import Sequence

from tokenpace.metrics.table import METRICS
from tokenpace.report.answers.tradeoffs import at, clear_phases, memory_and_outputs, speedup_of
from tokenpace.report.document import Paragraph, Section
from tokenpace.report.settling import what_would_settle
from tokenpace.summary.schema import Comparison, Figures, with_speedups
from tokenpace.summary.sentences import clause, crossovers, distinct, listed, varying_sizes


def answer(figures: Figures) -> Section:
    """A verdict for each pair, the greatest slowdown first."""
    varying = varying_sizes(row["case"] for row in figures["rows"])
    pairs: dict[tuple[str, str], list[Comparison]] = {}
    for one in with_speedups(figures):
        pairs.setdefault((one["variant"], one["baseline"]), []).append(one)
    section: Section = []
    open_questions = []
    for (variant, baseline), own in sorted(pairs.items(), key=lambda pair: min(map(speedup_of, pair[1]))):
        section.append(Paragraph(_verdict(own, varying), "title"))
        rest = memory_and_outputs(figures, variant, baseline)
        if notes := [*crossovers(own)[:1], *([f"It {rest}."] if rest else [])]:
            section.append(Paragraph(" ".join(notes)))
        if not {"faster", "slower"} & {one["verdict"] for one in own}:
            open_questions += [one for one in own if one["verdict"] == "unclear"]
    return [*section, *([Paragraph(what_would_settle(open_questions))] if open_questions else [])]


def _verdict(comparisons: Sequence[Comparison], varying: set[str]) -> str:
    variant, baseline = comparisons[0]["variant"], comparisons[0]["baseline"]
    verdicts = [name for name in ("slower", "faster") if any(one["verdict"] == name for one in comparisons)]
    if not verdicts:
        lowest = min(distinct(comparisons), key=speedup_of)
        is_same = all(one["verdict"] == "same" for one in comparisons)
        opening = "No change" if is_same else "No clear change"
        return f"{opening} from {baseline} to {variant}. The lowest speedup: {clause(lowest)}{at([lowest], varying)}."
    clauses = []
    for verdict in verdicts:
        found = [one for one in comparisons if one["verdict"] == verdict]
        furthest = (min if verdict == "slower" else max)(found, key=speedup_of)
        has_phases = any(METRICS[one["metric"]].phase for one in found)
        clauses += (
            clear_phases(found, [verdict], varying) if has_phases else [clause(furthest) + at([furthest], varying)]
        )
    cases = {str(one["case"]) for one in comparisons}
    changed = {str(one["case"]) for one in comparisons if one["verdict"] in verdicts}
    share = f" in {len(changed):,} of {len(cases):,} cases" if len(cases) > 1 else ""
    how = verdicts[0] if len(verdicts) == 1 else "partly slower and partly faster"
    return f"{variant} is {how} than {baseline}{share}: {listed(clauses)}."

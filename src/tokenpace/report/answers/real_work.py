"""What an answer must say first when the work was not the work that was asked for, or not the same on both sides."""

from dataclasses import replace

from tokenpace.report.answers.speed import where
from tokenpace.report.answers.tradeoffs import at
from tokenpace.report.document import Paragraph, Section
from tokenpace.summary.deviations import deviations_text
from tokenpace.summary.schema import Figures, NotComparable, not_comparable, with_speedups
from tokenpace.summary.sentences import (
    cases_text,
    clause,
    distinct,
    fullest_reason,
    listed,
    metrics_text,
    varying_sizes,
)
from tokenpace.summary.variant_results import PARTS_AT_ONCE

_ALLOW_THE_CHANGE = "It is no speedup of the same work. If the change is meant, say how much is allowed with --max-kl."
_EQUAL_PROMPTS = "Their tokenizers or chat templates may differ. With -p, both get prompts of the same length."
_EQUAL_LENGTHS = "With --ignore-eos, all answers have the same length."


def refusals(figures: Figures) -> Section:
    """Return a sentence for each variant that cannot be compared with its baseline, and what to do about it."""
    pairs: dict[tuple[str, str], list[NotComparable]] = {}
    for one in not_comparable(figures):
        pairs.setdefault((one["variant"], one["baseline"]), []).append(one)
    varying = varying_sizes(row["case"] for row in figures["rows"])
    section: Section = []
    for (variant, baseline), own in pairs.items():
        cases = [one["case"] for one in own]
        others = [one for one in with_speedups(figures) if one["variant"] == variant and one["case"] == cases[0]]
        extent = f" in {metrics_text(own)}" if others else ""
        place = f" at {cases_text(cases, varying)}" if varying else ""
        reason = fullest_reason(own)
        section.append(Paragraph(f"{variant} is not comparable with {baseline}{extent}{place}: {reason}.", "title"))
        if reason == PARTS_AT_ONCE:
            section.append(Paragraph(_ALLOW_THE_CHANGE))
        elif others:
            are_lengths_free = not _deviates(figures) and any(one["metric"] == "output_tps" for one in own)
            rest = f"What can be compared{at(others, varying)}: {listed(map(clause, distinct(others)))}."
            section.append(Paragraph(f"{rest} {_EQUAL_LENGTHS}" if are_lengths_free else rest))
        elif "prompt tokens" in reason and not _deviates(figures):
            section.append(Paragraph(_EQUAL_PROMPTS))
    return section


def _deviates(figures: Figures) -> bool:
    return any(row["deviations"] for row in figures["rows"] if row["status"] == "ok")


def with_real_work(answer: Section, figures: Figures) -> Section:
    """Extend an answer's headline with how the work differed from the plan, if it did."""
    rows = [row for row in figures["rows"] if row["status"] == "ok" and row["deviations"]]
    if not (rows and answer and isinstance(headline := answer[0], Paragraph)):
        return answer
    place = where(rows[0], figures["rows"]).strip() if len(rows) < len(figures["rows"]) else ""
    others = f" {len(rows) - 1:,} more of the rows deviate too." if len(rows) > 1 else ""
    clause = ", ".join(filter(None, [place, deviations_text(rows[0]["deviations"])]))
    text = f"{headline.text.removesuffix('.')}, but not on the work that was asked for: {clause}.{others}"
    return [replace(headline, text=text), *answer[1:]]

"""The regression gate."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tokenpace.metrics.table import METRICS
from tokenpace.records import Case
from tokenpace.stats.speedups import Outcome, gate_outcome
from tokenpace.summary import sentences
from tokenpace.summary.quality import doubt_text, excess_text
from tokenpace.summary.schema import (
    Comparison,
    Figures,
    Finding,
    GateResult,
    NotComparable,
    not_comparable,
    with_speedups,
)
from tokenpace.summary.variant_results import VariantResults

T = TypeVar("T", Comparison, NotComparable, Finding)


def has_gate(options: Mapping[str, Any]) -> bool:
    """Whether these options set any limit for the gate."""
    return any(options.get(name) is not None for name in ("fail_if_slower", "fail_if_memory_grows", "max_kl"))


def add_gate(
    figures: Figures, pairs: Sequence[tuple[VariantResults, VariantResults | None]], options: Mapping[str, Any]
) -> None:
    """Add the gate's result, if the options ask for one. `pairs` holds each baseline with its counterpart."""
    if not has_gate(options):
        return
    slower, memory, max_kl = options["fail_if_slower"], options["fail_if_memory_grows"], options.get("max_kl")
    varying = sentences.varying_sizes(row["case"] for row in figures["rows"])
    reasons = [reason for baseline, variant in pairs for reason in _lost_rows(baseline, variant)]
    doubts: list[str] = []
    undecided: list[str] = []
    if not figures["comparisons"]:
        reasons.append("There is nothing to compare.")
    else:
        reasons += [text for baseline, variant in pairs if variant for text in _uncompared(figures, baseline, variant)]
    unexcused = [one for one in not_comparable(figures) if not _is_covered_by_phases(one, figures)]
    for refused in _by_variant(unexcused):
        reasons.append(_told(refused[0], f"not comparable, as {sentences.fullest_reason(refused)}", refused, varying))
    if slower is not None:
        least_speedup = 1 / (1 + slower)
        for own in _by_variant(with_speedups(figures)):
            unsure = [one for one in own if (one["speedup"]["low"] or 0) < least_speedup]
            outcomes = [(gate_outcome(one["speedup"], least_speedup), one) for one in own]
            if too_slow := [one for outcome, one in outcomes if outcome == "failed"]:
                reasons.append(_slowdown(too_slow, varying))
            elif unsure and options.get("fail_if_unclear"):
                reasons.append(_slowdown(unsure, varying))
            elif seems_slow := [one for outcome, one in outcomes if outcome == "undecided"]:
                undecided.append(_slowdown(seems_slow, varying))
            elif unsure:
                doubts.append(_slowdown(unsure, varying))
    if memory is not None:
        reasons += [text for own in _by_variant(figures["findings"]) for text in _memory_growth(own, memory, varying)]
    if max_kl is not None:
        for result in figures.get("quality", []):
            if excess := excess_text(result, max_kl):
                reasons.append(excess)
            elif doubt := doubt_text(result, max_kl):
                (doubts if result["within_limit"] else reasons).append(doubt)
    outcome: Outcome = "failed" if reasons else "undecided" if undecided else "passed"
    figures["gate"] = GateResult(
        outcome=outcome, passed=outcome == "passed", reasons=reasons + undecided, doubts=doubts
    )


def joined(gates: Mapping[str, GateResult]) -> GateResult:
    """Several runs' gates, by their labels, as one that passes only if all of them do."""
    reasons = [f"{label}: {reason}" for label, gate in gates.items() for reason in gate["reasons"]]
    doubts = [f"{label}: {doubt}" for label, gate in gates.items() for doubt in gate["doubts"]]
    outcome = min((gate["outcome"] for gate in gates.values()), key=("failed", "undecided", "passed").index)
    return GateResult(outcome=outcome, passed=outcome == "passed", reasons=reasons, doubts=doubts)


def _by_variant(items: Sequence[T]) -> list[list[T]]:
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(item["variant"], []).append(item)
    return list(groups.values())


def _is_covered_by_phases(refused: NotComparable, figures: Figures) -> bool:
    """Return whether a gate can do without a comparison, as neither row deviates and each phase has a verdict.

    That is so where a change in rounding makes a model end its answers at other places.
    """
    names, case = (refused["baseline"], refused["variant"]), refused["case"]
    if any(row["deviations"] for row in figures["rows"] if row["variant"] in names and row["case"] == case):
        return False
    own = [one for one in figures["comparisons"] if (one["variant"], one["case"]) == (refused["variant"], case)]
    phases = {METRICS[one["metric"]].phase for one in own} - {None}
    return bool(phases) and phases <= {METRICS[one["metric"]].phase for one in own if one["speedup"]}


def _slowdown(comparisons: Sequence[Comparison], varying: set[str]) -> str:
    """Tell one variant's slowdown once: by the phases that slowed in its worst case, and then the other cases."""
    worst = min(comparisons, key=lambda one: (sentences.is_vague(one["speedup"]), one["speedup"]["value"] or 0))
    there = sentences.distinct([one for one in comparisons if one["case"] == worst["case"]])
    phases = [one for one in there if METRICS[one["metric"]].phase] or there
    return _told(worst, sentences.listed(map(sentences.clause, phases)), comparisons, varying)


def _memory_growth(findings: Sequence[Finding], limit: float, varying: set[str]) -> Iterator[str]:
    if unknown := [one for one in findings if one["memory_ratio"] is None]:
        yield _told(unknown[0], "no memory figure of the baseline's kind", unknown, varying)
    if grown := [one for one in findings if (one["memory_ratio"] or 0) > 1 + limit]:
        worst = max(grown, key=lambda one: one["memory_ratio"] or 0)
        yield _told(worst, f"{sentences.times(worst['memory_ratio'] or 0)} the memory", grown, varying)


def _told(worst: T, what: str, everywhere: Sequence[T], varying: set[str]) -> str:
    others = [one["case"] for one in everywhere if one["case"] != worst["case"]]
    where = f" at {sentences.cases_text([worst['case']], varying)}" if varying else ""
    also = f" Also at {sentences.cases_text(others, varying)}." if others else ""
    return f"{worst['variant']} against {worst['baseline']}{where}: {what}.{also}"


def _uncompared(figures: Figures, baseline: VariantResults, variant: VariantResults) -> Iterator[str]:
    """Name the cases that both measured, but in no pair of trials, as when a run was interrupted between them."""
    compared = {Case(**one["case"]) for one in figures["comparisons"] if one["variant"] == variant.label}
    measured = [case for case in baseline.run.experiment.cases if baseline.was_measured(case)]
    if cases := [str(case) for case in measured if variant.was_measured(case) and case not in compared]:
        yield f"At {sentences.listed(cases)}: {variant.label} has too few trials to compare with {baseline.label}."


def _lost_rows(baseline: VariantResults, variant: VariantResults | None) -> list[str]:
    """Name the cases that the baseline measured and the variant did not."""

    def fate(case: Case) -> str:
        failure = variant and variant.run.failure(variant.variant, case)
        if variant and (failure or variant.trials(case)):
            return f"{variant.label} fails ({failure.status if failure else 'too many requests failed'})"
        return "it has no counterpart"

    measured = filter(baseline.was_measured, baseline.run.experiment.cases)
    lost: dict[str, list[str]] = {}
    for case in measured:
        if not (variant and variant.was_measured(case)):
            lost.setdefault(fate(case), []).append(str(case))
    return [f"At {sentences.listed(cases)}: {baseline.label} is fine, but {why}." for why, cases in lost.items()]

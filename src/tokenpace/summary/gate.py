"""The regression gate."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenpace.records import Case
from tokenpace.summary import sentences
from tokenpace.summary.comparisons import VariantResults
from tokenpace.summary.schema import Comparison, Figures, Finding, GateResult


def add_gate(
    figures: Figures, pairs: Sequence[tuple[VariantResults, VariantResults | None]], options: Mapping[str, Any]
) -> None:
    """Add the gate's result, if the options ask for one. `pairs` holds each baseline with its counterpart."""
    slower, memory = options["fail_if_slower"], options["fail_if_memory_grows"]
    if slower is None and memory is None:
        return
    reasons = [reason for baseline, variant in pairs for reason in _lost_rows(baseline, variant)]
    doubts: list[str] = []
    if not figures["comparisons"]:
        reasons.append("There is nothing to compare.")
    if slower is not None:
        least_speedup = 1 / (1 + slower)
        for one in figures["comparisons"]:
            text = f"At {sentences.case_text(one['case'])}: {one['variant']} {sentences.clause(_without_margin(one))}."
            if _is_too_slow(one, least_speedup):
                reasons.append(text)
            elif (one["speedup"]["low"] or 0) < least_speedup:
                (reasons if options.get("fail_if_unclear") else doubts).append(text)
    if memory is not None:
        reasons += filter(None, (_memory_growth(finding, memory) for finding in figures["findings"]))
    figures["gate"] = GateResult(passed=not reasons, reasons=reasons, doubts=doubts)


def _is_too_slow(comparison: Comparison, least_speedup: float) -> bool:
    """Whether a speedup is past the limit and no accident, or has too few trials to tell.

    It goes by the interval and not by the verdict, which calls anything within --margin the same.
    """
    value, high = comparison["speedup"]["value"], comparison["speedup"]["high"]
    if value is None or high is None:
        return True
    return value < least_speedup and (high < 1 or sentences.says_nothing(comparison))


def _without_margin(comparison: Comparison) -> Comparison:
    """The comparison with the verdict that it would have at a margin of zero, which is how the gate sees it."""
    if comparison["verdict"] != "same":
        return comparison
    return {**comparison, "verdict": "slower" if (comparison["speedup"]["high"] or 1) < 1 else "unclear"}


def _memory_growth(finding: Finding, limit: float) -> str | None:
    ratio, where = finding["memory_ratio"], f"At {sentences.case_text(finding['case'])}: {finding['variant']}"
    if ratio is None:
        return f"{where} has no memory figure of the baseline's kind."
    return f"{where} needs {ratio - 1:.1%} more memory." if ratio > 1 + limit else None


def _lost_rows(baseline: VariantResults, variant: VariantResults | None) -> list[str]:
    """Name the cases that the baseline measured and the variant did not."""

    def fate(case: Case) -> str:
        failure = variant and variant.run.failure(variant.variant, case)
        if variant and (failure or variant.trials(case)):
            return f"{variant.label} fails ({failure.status if failure else 'too many requests failed'})"
        return "it has no counterpart"

    measured = filter(baseline.was_measured, baseline.run.experiment.cases)
    lost = [case for case in measured if not (variant and variant.was_measured(case))]
    return [f"At {case}: {baseline.label} is fine, but {fate(case)}." for case in lost]

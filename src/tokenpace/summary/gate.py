"""The regression gate."""

from collections.abc import Sequence

from tokenpace.records import Case
from tokenpace.summary import sentences
from tokenpace.summary.comparisons import VariantResults
from tokenpace.summary.schema import Figures, GateResult


def add_gate(
    figures: Figures,
    pairs: Sequence[tuple[VariantResults, VariantResults | None]],
    slower: float | None,
    memory: float | None,
) -> None:
    """`pairs` holds each baseline with its counterpart, if it has one."""
    if slower is None and memory is None:
        return
    reasons = [reason for baseline, variant in pairs for reason in _lost_rows(baseline, variant)]
    doubts = []
    if not figures["comparisons"]:
        reasons.append("There is nothing to compare.")
    for one in figures["comparisons"] if slower is not None else ():
        assert slower is not None
        value, low = one["speedup"]["value"], one["speedup"]["low"]
        text = f"At {sentences.case_text(one['case'])}: {one['variant']} {sentences.clause(one)}."
        limit = 1 / (1 + slower)
        is_past_limit = value is not None and value < limit
        if low is None or (is_past_limit and (one["verdict"] == "slower" or sentences.says_nothing(one))):
            reasons.append(text)
        elif low < limit:
            doubts.append(text)
    for finding in figures["findings"] if memory is not None else ():
        assert memory is not None
        ratio, where = finding["memory_ratio"], f"At {sentences.case_text(finding['case'])}: {finding['variant']}"
        if ratio is None:
            reasons.append(f"{where} has no memory figure of the baseline's kind.")
        elif ratio > 1 + memory:
            reasons.append(f"{where} needs {ratio - 1:.1%} more memory.")
    figures["gate"] = GateResult(passed=not reasons, reasons=reasons, doubts=doubts)


def _lost_rows(baseline: VariantResults, variant: VariantResults | None) -> list[str]:
    def fate(case: Case) -> str:
        failure = variant and variant.samples.run.failure(variant.variant, case)
        if variant and (failure or variant.trials(case)):
            return f"{variant.label} fails ({failure.status if failure else 'too many requests failed'})"
        return "it has no counterpart"

    cases = baseline.samples.run.header.cases
    lost = [case for case in cases if baseline.is_fine(case) and not (variant and variant.is_fine(case))]
    return [f"At {case}: {baseline.label} is fine, but {fate(case)}." for case in lost]

"""What else differs between a variant and its baseline: each phase's speed, memory and outputs."""

from collections.abc import Sequence

from tokenpace.commands import COMMANDS
from tokenpace.metrics.table import METRICS
from tokenpace.report.tables import is_served
from tokenpace.summary.schema import Comparison, Figures
from tokenpace.summary.sentences import cases_text, clause, distinct, listed, memory_text

_OUTPUT_NOUNS = {"token": "tokens", "id": "ids", "word": "opening words"}


def speedup_of(comparison: Comparison) -> float:
    return comparison["speedup"]["value"] or 1


def at(comparisons: Sequence[Comparison], varying: set[str]) -> str:
    """Where these comparisons were made, if there was more than one case."""
    return f" at {cases_text((one['case'] for one in comparisons), varying)}" if varying else ""


def clear_phases(comparisons: Sequence[Comparison], verdicts: Sequence[str], varying: set[str]) -> list[str]:
    """For each phase with one of these verdicts, its speedup in the case where it is furthest from 1."""
    phases = [one for one in distinct(comparisons) if METRICS[one["metric"]].phase]
    clauses = []
    for verdict in verdicts:
        for metric in dict.fromkeys(one["metric"] for one in phases):
            if found := [one for one in phases if (one["metric"], one["verdict"]) == (metric, verdict)]:
                furthest = (min if verdict == "slower" else max)(found, key=speedup_of)
                others = [one for one in found if one is not furthest]
                also = f" (also {verdict}{at(others, varying)})" if others else ""
                clauses.append(clause(furthest) + at([furthest], varying) + also)
    return clauses


def memory_and_outputs(figures: Figures, variant: str, baseline: str) -> str:
    """A predicate such as "needs 0.50x the memory and gives the same tokens", or nothing if neither is known."""
    findings = [one for one in figures["findings"] if (one["variant"], one["baseline"]) == (variant, baseline)]
    parts = []
    if ratios := [one["memory_ratio"] for one in findings if one["memory_ratio"]]:
        parts.append(f"needs {memory_text(ratios)}")
    if outputs := [one["outputs"] for one in findings if one["outputs"]]:
        is_same = all(one["identical_share"] == 1 for one in outputs)
        noun = _OUTPUT_NOUNS[_output_unit(figures, variant)]
        parts.append(f"gives {'the same' if is_same else 'different'} {noun}")
    return listed(parts)


def _output_unit(figures: Figures, variant: str) -> str:
    """What a variant's outputs were compared by. A local run keeps its tokens in a report that has a load test too."""
    command = COMMANDS[figures["command"]]
    is_local = not any(is_served(row) for row in figures["rows"] if row["variant"] == variant)
    return (COMMANDS["run"] if command.measures_a_server and is_local else command).output_unit

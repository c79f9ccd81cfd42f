"""Comparisons in plain words."""

from collections.abc import Sequence
from typing import Any

from tokenpace.metrics.table import METRICS
from tokenpace.records import Case
from tokenpace.summary.schema import Comparison, Finding


def case_text(sizes: dict[str, Any]) -> str:
    return str(Case(**sizes))


def ratio_digits(*ratios: float) -> int:
    """As few decimals as tell the ratios from each other and from 1."""
    marks = {*ratios, 1.0}
    least = 1 if min(ratios) >= 2 else 2
    return next((n for n in range(least, 3) if len({round(mark, n) for mark in marks}) == len(marks)), 3)


def says_nothing(comparison: Comparison) -> bool:
    """There is no interval, or one so wide that it holds a halving and a doubling alike."""
    low, high = comparison["speedup"]["low"], comparison["speedup"]["high"]
    return low is None or high is None or (comparison["verdict"] == "unclear" and high > 4 * low)


def clause(comparison: Comparison) -> str:
    verb, verdict = METRICS[comparison["metric"]].verb, comparison["verdict"]
    value, low, high = (comparison["speedup"][key] for key in ("value", "low", "high"))
    assert value
    if low is None or high is None or says_nothing(comparison):
        return f"{verb} {value:.2f}x as fast (too few trials)"
    if verdict == "same":
        return f"{verb} at the same speed"
    if verdict == "slower":
        value, low, high = 1 / value, 1 / high, 1 / low
    digits = ratio_digits(value, low, high)
    span = f"{low:.{digits}f}-{high:.{digits}f}"
    if verdict == "unclear":
        return f"{verb} {span}x as fast (unclear)"
    return f"{verb} {value:.{digits}f}x {verdict} ({span})"


def _worth_saying(comparisons: Sequence[Comparison]) -> list[Comparison]:
    has_latencies = any(one["metric"] == "ttft_ms" for one in comparisons)  # which say the same, as a user feels it
    return [one for one in comparisons if not (has_latencies and one["metric"] in ("prefill_tps", "decode_tps"))]


def finding(comparisons: Sequence[Comparison], memory_ratio: float | None) -> str:
    clauses = list(map(clause, _worth_saying(comparisons)))
    if memory_ratio:
        clauses.append(
            "needs the same memory" if abs(memory_ratio - 1) < 0.01 else f"needs {memory_ratio:.2f}x the memory"
        )
    listed = f"{', '.join(clauses[:-1])} and {clauses[-1]}" if len(clauses) > 1 else clauses[0]
    return f"{comparisons[0]['variant']} {listed}."


def digests(comparisons: Sequence[Comparison], findings: Sequence[Finding], noun: str) -> list[str]:
    """A sentence for each variant, over all its cases."""
    groups: dict[tuple[str, str], dict[str, list[Comparison]]] = {}
    for one in _worth_saying(comparisons):
        groups.setdefault((one["baseline"], one["variant"]), {}).setdefault(one["metric"], []).append(one)
    sentences = []
    for (baseline, variant), metrics in groups.items():
        own = [one for one in findings if (one["baseline"], one["variant"]) == (baseline, variant)]
        clauses = [f"{METRICS[metric].verb} {_tally(found)}" for metric, found in metrics.items()]
        if memory := [one["memory_ratio"] for one in own if one["memory_ratio"]]:
            clauses.append(f"needs {_span(memory)} the memory")
        sentences.append(
            f"Against {baseline} in {len(own):,} cases, {variant} {'; '.join(clauses)}.{sameness(own, noun)}"
        )
    return sentences


def sameness(findings: Sequence[Finding], noun: str) -> str:
    """A sentence to add, if outputs were compared."""
    compared = [one["outputs"] for one in findings if one["outputs"]]
    requests = sum(one["requests"] for one in compared)
    same = round(sum(one["requests"] * one["identical_share"] for one in compared))
    if not compared:
        return ""
    return f" Same {noun}." if same == requests else f" Same {noun} in {same} of {requests} requests."


def _span(ratios: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{ratio:.2f}x" for ratio in (min(ratios), max(ratios))))


def _tally(comparisons: Sequence[Comparison]) -> str:
    parts = []
    for verdict in ("faster", "slower", "same", "unclear"):
        if ratios := [one["speedup"]["value"] or 1 for one in comparisons if one["verdict"] == verdict]:
            span = _span([max(ratio, 1 / ratio) for ratio in ratios])
            words = {"same": "at the same speed", "unclear": "with no clear difference"}.get(
                verdict, f"{span} {verdict}"
            )
            parts.append(f"{words} in {'all' if len(ratios) == len(comparisons) else f'{len(ratios):,}'}")
    return ", ".join(parts)


def crossovers(comparisons: Sequence[Comparison]) -> list[str]:
    """Where one variant wins some cases and loses others."""
    groups: dict[tuple[str, str], dict[str, list[str]]] = {}
    for one in comparisons:
        groups.setdefault((one["variant"], one["metric"]), {}).setdefault(one["verdict"], []).append(
            case_text(one["case"])
        )
    return [
        f"Crossover: {variant} {METRICS[metric].verb} slower at {'; '.join(cases['slower'])}, "
        f"but faster at {'; '.join(cases['faster'])}."
        for (variant, metric), cases in groups.items()
        if {"slower", "faster"} <= cases.keys()
    ]

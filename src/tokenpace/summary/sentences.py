"""Comparisons in plain words.

A ratio is said in one way: a variant's speed over its baseline's, with the interval's ends. Above 1 is faster.
"""

from collections.abc import Iterable, Sequence
from math import floor, log10
from typing import Any

from tokenpace.metrics.table import METRICS
from tokenpace.records import Case
from tokenpace.stats.intervals import Figure
from tokenpace.summary.schema import Comparison, NotComparable

_TOO_FEW = "too few trials"
_MANY_TRIALS = 10
_WIDEST = 4  # An interval whose ends are further apart holds a halving and a doubling alike.
_MOST_LISTED = 4
_LATENCY_OF = {"prefill_tps": "ttft_ms", "decode_tps": "tpot_ms"}


def listed(words: Iterable[str]) -> str:
    """Join words as in "a, b and c". Of many, only the first few are named."""
    items = list(words)
    separator = "; " if any(", " in item for item in items) else ", "
    if len(items) > _MOST_LISTED + 1:
        items[_MOST_LISTED:] = [f"{len(items) - _MOST_LISTED:,} more"]
    last = "; and " if separator == "; " else " and "
    return separator.join(items[:-1]) + last + items[-1] if len(items) > 1 else "".join(items)


def counted(count: float, noun: str) -> str:
    """A number with its noun, as in "1 user" or "2.5 requests"."""
    return f"{count:,.10g} {noun}{'' if count == 1 else 's'}"


def upper_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def lower_first(text: str) -> str:
    return text[:1].lower() + text[1:]


def case_text(sizes: dict[str, Any]) -> str:
    return str(Case(**{"prompt_tokens": None} | sizes))


def varying_sizes(cases: Iterable[dict[str, Any]]) -> set[str]:
    """The sizes that tell these cases apart."""
    cases = list(cases)
    keys = {key for case in cases for key in case}
    varying = {key.removeprefix("min_") for key in keys if any(case.get(key) != cases[0].get(key) for case in cases)}
    return {key for key in keys if key.removeprefix("min_") in varying}  # The two ends of a range go together.


def fixed_sizes_text(cases: Iterable[dict[str, Any]]) -> str:
    """Name the sizes that all these cases share."""
    cases = list(cases) or [{}]
    varying = varying_sizes(cases)
    return case_text({key: value for key, value in cases[0].items() if key not in varying})


def cases_text(cases: Iterable[dict[str, Any]], varying: set[str]) -> str:
    """Name some cases by the sizes that vary, as in "batch 1, 2 and 4"."""
    texts = list(dict.fromkeys(case_text({key: case[key] for key in varying & case.keys()}) for case in cases))
    if len({key.removeprefix("min_") for key in varying}) == 1:
        return listed([*texts[:1], *(text.partition(" ")[2] for text in texts[1:])])
    return listed(texts)


def _decimals(*ratios: float) -> int:
    """As few decimals as keep two digits of each ratio, and tell them from each other and from 1."""
    marks, smallest = {*ratios, 1.0}, min(ratios)
    least = 0 if smallest >= 20 else 1 if smallest >= 2 else max(2, 1 - floor(log10(smallest)))
    enough = (n for n in range(least, 3) if len({round(mark, n) for mark in marks}) == len(marks))
    return next(enough, max(least, 3))


def times(value: float) -> str:
    """A ratio that has no interval, as one of memory."""
    return f"{value:,.{_decimals(value)}f}x"


def ratio(speedup: Figure, words: str = "") -> str:
    """A speedup with its interval, as in "1.25x (1.21-1.29)". Any `words` go before the interval.

    Of a very wide interval only the end nearer to 1 says anything, and nothing does if 1 is inside it.
    """
    value, low, high = speedup["value"], speedup["low"], speedup["high"]
    if value is None or low is None or high is None or is_vague(speedup):
        return _TOO_FEW
    words = words and f" {words}"
    if high > _WIDEST * low:
        return f"at least {times(low)}{words}" if low > 1 else f"at most {times(high)}{words}"
    digits = _decimals(value, low, high)
    return f"{value:,.{digits}f}x{words} ({low:,.{digits}f}-{high:,.{digits}f})"


def is_vague(speedup: Figure) -> bool:
    """Whether there is no interval, or a very wide one that holds 1."""
    low, high = speedup["low"], speedup["high"]
    return low is None or high is None or (low <= 1 <= high and high > _WIDEST * low)


def speedup_or_reason(comparison: Comparison) -> str:
    """A comparison's speedup, or why it has none."""
    if lacks_rounds(comparison):
        return "too few rounds"
    return "too noisy" if is_too_noisy(comparison) else ratio(comparison["speedup"])


def lacks_rounds(comparison: Comparison) -> bool:
    """Whether several paired trials gave no interval, as they do for variants loaded one at a time in one round."""
    return comparison["method"] == "trials" and comparison["trials"] > 1 and comparison["speedup"]["low"] is None


def is_too_noisy(comparison: Comparison) -> bool:
    """Whether an interval says nothing, though it rests on many trials."""
    speedup = comparison["speedup"]
    return speedup["low"] is not None and is_vague(speedup) and comparison["trials"] >= _MANY_TRIALS


def clause(comparison: Comparison) -> str:
    """One metric's speedup, as in "decode 1.25x as fast (1.21-1.29)"."""
    label = METRICS[comparison["metric"]].label
    if is_vague(comparison["speedup"]):
        return f"{label} unknown ({speedup_or_reason(comparison)})"
    return f"{label} {ratio(comparison['speedup'], 'as fast')}"


def distinct(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Of one pair's comparisons in one case, leave out a phase's speed where its latency says the same."""
    metrics = {one["metric"] for one in comparisons}
    return [one for one in comparisons if _LATENCY_OF.get(one["metric"]) not in metrics]


def memory_text(ratios: Sequence[float]) -> str:
    """Peak memory against the baseline's, over one case or several."""
    if all(abs(one - 1) < 0.01 for one in ratios):
        return "the same memory"
    if abs(min(ratios) - 1) < 0.01:
        return f"up to {times(max(ratios))} the memory"
    return " to ".join(dict.fromkeys(map(times, (min(ratios), max(ratios))))) + " the memory"


def metrics_text(comparisons: Iterable[NotComparable]) -> str:
    """List the metrics of some comparisons by their labels."""
    return listed(dict.fromkeys(METRICS[one["metric"]].label for one in comparisons))


def fullest_reason(refused: Sequence[NotComparable]) -> str:
    """Return the reason that names the most amounts, of those in the first case that has any."""
    return max((one["reason"] for one in refused if one["case"] == refused[0]["case"]), key=len)


def finding(comparisons: Sequence[Comparison | NotComparable], memory_ratio: float | None) -> str:
    """All that is known of one variant against its baseline in one case."""
    judged = distinct([one for one in comparisons if one["verdict"] != "not_comparable"])
    clauses = [clause(one) + ("" if is_vague(one["speedup"]) else f", {one['verdict']}") for one in judged]
    if refused := [one for one in comparisons if one["verdict"] == "not_comparable"]:
        clauses.append(f"{metrics_text(refused)} not comparable, as {fullest_reason(refused)}")
    memory = [memory_text([memory_ratio])] if memory_ratio else []
    return f"{comparisons[0]['variant']} against {comparisons[0]['baseline']}: {'; '.join(clauses + memory)}."


def crossovers(comparisons: Sequence[Comparison]) -> list[str]:
    """Say where a variant beats its baseline in some cases and loses to it in others."""
    varying = varying_sizes(one["case"] for one in comparisons)
    groups: dict[tuple[str, str, str], dict[str, list[dict[str, Any]]]] = {}
    for one in comparisons:
        by_verdict = groups.setdefault((one["variant"], one["baseline"], one["metric"]), {})
        by_verdict.setdefault(one["verdict"], []).append(one["case"])
    return [
        f"Crossover in {METRICS[metric].label}: {variant} is slower than {baseline} at "
        f"{cases_text(cases['slower'], varying)}, but faster at {cases_text(cases['faster'], varying)}."
        for (variant, baseline, metric), cases in groups.items()
        if {"slower", "faster"} <= cases.keys()
    ]

"""When a case is precise enough to take no more trials."""

from collections.abc import Sequence
from math import log

from tokenpace.metrics.comparable import comparable
from tokenpace.metrics.table import judged
from tokenpace.metrics.values import log_speeds
from tokenpace.records import Case, Run
from tokenpace.stats.intervals import Estimate, median
from tokenpace.stats.multiplicity import paired_alpha
from tokenpace.stats.speedups import Speedup, paired, process_reach
from tokenpace.stats.within_run import each_speedup

ROW_PRECISION = 0.02
SPEEDUP_PRECISION = 0.01  # half the default margin, which leaves room for the verdict "same"
# A few values can agree by luck, and stopping on that luck would make intervals too narrow.
_LEAST_PAIRS = 4
_LEAST_ROUNDS = 8
_LARGE_DIFFERENCE = 6  # half-widths of its interval


def row_precision(run: Run) -> float:
    return ROW_PRECISION if run.budget.precision is None else run.budget.precision


def row_is_precise(run: Run, variant: str, case: Case) -> bool:
    """Whether each of the row's own speeds is known to within --precision."""
    metrics, trials = judged(run.experiment.command, case.generation_tokens), run.trials(variant, case)
    speeds = (list(log_speeds(metric.name, trials).values()) for metric in metrics)
    return all(_is_within(median(one), row_precision(run)) for one in speeds if one)


def pairs_are_precise(run: Run, variants: Sequence[str], case: Case) -> bool:
    """Whether more trials of these same processes would narrow no speedup beyond --precision."""
    first, *others = (run.trials(variant, case) for variant in variants)
    found = (
        paired(log_speeds(metric.name, first), log_speeds(metric.name, other), paired_alpha(run.experiment))
        for other in others
        for metric in comparable(run.experiment.command, first, other)
    )
    return all(_is_within(one.sampling, row_precision(run)) for one in found if one)


def is_settled(run: Run, variants: Sequence[str], case: Case) -> bool:
    """Whether every speedup is known well enough to need no further round."""
    first, *others = variants

    def is_variant_settled(other: str) -> bool:
        settled = (_is_settled(one, run.budget.precision) for _, one in each_speedup(run, first, other, case))
        return next(settled, False) and all(settled)  # A variant with no speedup yet is not settled.

    return bool(others) and all(map(is_variant_settled, others))


def _is_settled(speedup: Speedup, precision: float | None) -> bool:
    """Whether a speedup is within --precision or, unless that was given, many times larger than its doubt.

    Neither looks at whether the interval leaves out 1. Stopping on that would raise the rate of false verdicts.
    """
    width = speedup.overall.half_width
    if width is None or (speedup.method == "trials" and speedup.trials < _LEAST_PAIRS):
        return False
    if speedup.method == "steps" and speedup.overall.reach:
        width = min(speedup.overall.reach)  # The other arm allows for hand-overs, which no further trial would narrow.
    if speedup.rounds < _LEAST_ROUNDS:
        width = max(width, process_reach(speedup.rounds, speedup.alpha))
    if precision is not None:
        return width <= log(1 + precision)
    return width <= max(log(1 + SPEEDUP_PRECISION), abs(speedup.overall.centre) / _LARGE_DIFFERENCE)


def _is_within(estimate: Estimate, precision: float) -> bool:
    return estimate.half_width is not None and estimate.half_width <= log(1 + precision)

"""When a case is precise enough to take no more trials."""

from collections.abc import Sequence
from math import log

from tokenpace.metrics.comparable import comparable
from tokenpace.metrics.table import judged
from tokenpace.metrics.values import log_speeds
from tokenpace.records import Case, Run
from tokenpace.stats.intervals import Estimate, median
from tokenpace.stats.multiplicity import paired_alpha
from tokenpace.stats.speedups import paired

ROW_PRECISION = 0.02


def row_is_precise(run: Run, variant: str, case: Case) -> bool:
    """Whether each of the row's own speeds is known to within --precision."""
    metrics, trials = judged(run.experiment.command, case.generation_tokens), run.trials(variant, case)
    speeds = (list(log_speeds(metric.name, trials).values()) for metric in metrics)
    return all(_is_within(median(one), run.budget.precision or ROW_PRECISION) for one in speeds if one)


def pairs_are_precise(run: Run, variants: Sequence[str], case: Case) -> bool:
    """Whether more trials of these same processes would narrow no speedup beyond --precision."""
    first, *others = (run.trials(variant, case) for variant in variants)
    speedups = (
        paired(log_speeds(metric.name, first), log_speeds(metric.name, other), paired_alpha(run.experiment))
        for other in others
        for metric in comparable(run.experiment.command, first, other)
    )
    return all(_is_within(one.sampling, run.budget.precision or ROW_PRECISION) for one in speedups if one)


def _is_within(estimate: Estimate, precision: float) -> bool:
    return estimate.half_width is not None and estimate.half_width <= log(1 + precision)

"""When a case is precise enough to take no more trials."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import log

from tokenpace.commands import COMMANDS
from tokenpace.metrics.table import judged
from tokenpace.metrics.values import log_speeds
from tokenpace.records import Case, Run
from tokenpace.stats.intervals import Estimate, median
from tokenpace.stats.speedups import Speedup, process_reach
from tokenpace.stats.within_run import each_speedup

ROW_PRECISION = 0.02
SPEEDUP_PRECISION = 0.01  # half the default margin, which leaves room for the verdict "same"
# A few values can agree by luck, and stopping on that luck would make intervals too narrow.
_LEAST_PAIRS = 4
_LEAST_ROUNDS = 6
_LARGE_DIFFERENCE = 6  # half-widths of its interval


def row_precision(run: Run) -> float:
    return ROW_PRECISION if run.budget.precision is None else run.budget.precision


def row_is_precise(run: Run, variant: str, case: Case) -> bool:
    """Whether each of the row's own speeds is known to within --precision."""
    metrics, trials = judged(run.experiment.command, case.generation_tokens), run.trials(variant, case)
    speeds = (list(log_speeds(metric.name, trials).values()) for metric in metrics)
    return all(_is_within(median(one), row_precision(run)) for one in speeds if one)


def unsettled_metrics(run: Run, variants: Sequence[str], case: Case, by_these_processes: bool = False) -> Iterator[str]:
    """Yield the metrics whose speedups need more trials. Variants that have no speedup yet need them for the main one.

    With `by_these_processes`, it leaves out the doubt that only restarting the workers could remove.
    """
    first, *others = variants
    for other in others:
        has_speedup = False
        for name, speedup in each_speedup(run, first, other, case):
            has_speedup = True
            if not _is_settled(run, speedup, by_these_processes):
                yield name
        if not has_speedup:
            yield COMMANDS[run.experiment.command].main_metric


def _is_settled(run: Run, speedup: Speedup, by_these_processes: bool) -> bool:
    """Return whether a speedup decides any gate, and is within --precision or many times larger than its doubt.

    Without a gate, nothing looks at whether the interval leaves out 1. Stopping on that would give false verdicts.
    """
    if by_these_processes:
        speedup = replace(speedup, overall=speedup.sampling)
    limit, precision = run.experiment.options.get("fail_if_slower"), run.budget.precision
    if not speedup.overall.reach or (speedup.method == "trials" and speedup.trials < _LEAST_PAIRS):
        return False
    if limit is not None and not speedup.is_decided(1 / (1 + limit)):
        return False
    width = min(speedup.overall.reach)  # The other arm allows for hand-overs, which no further trial would narrow.
    if precision is None and width <= abs(speedup.overall.centre) / _LARGE_DIFFERENCE:
        return True
    if speedup.rounds < _LEAST_ROUNDS and not by_these_processes:
        width = max(width, process_reach(speedup.rounds, speedup.alpha))
    return width <= log(1 + (SPEEDUP_PRECISION if precision is None else precision))


def _is_within(estimate: Estimate, precision: float) -> bool:
    return estimate.half_width is not None and estimate.half_width <= log(1 + precision)

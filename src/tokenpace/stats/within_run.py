"""A variant's speedups over the baseline of its own run: from steps where they can be trusted, else from trials."""

from collections.abc import Iterator
from dataclasses import replace
from math import sqrt

from tokenpace.metrics.comparable import comparable
from tokenpace.metrics.table import Metric
from tokenpace.metrics.values import log_speeds
from tokenpace.records import Case, Run
from tokenpace.stats.intervals import normal_reach
from tokenpace.stats.multiplicity import paired_alpha
from tokenpace.stats.speedups import PROCESS_DEVIATION, Speedup, paired
from tokenpace.stats.steps import stepped

# The standard deviation of speed between identical fork servers that each started anew. Forking again does not renew
# it. benchmarks/process_variation.py measures it.
FORK_SERVER_DEVIATION = 0.004
# The same between copies of a model in one process, whose weights never move. benchmarks/own_model.py checks it.
OBJECT_DEVIATION = 0.004
# A false alarm would swap a good interval for a stray one, so the check is stricter than the intervals are.
_CHECK_STRICTNESS = 5


def speedups(run: Run, baseline: str, variant: str, case: Case) -> dict[str, Speedup]:
    """The speedup by each metric that the two can be compared by."""
    return dict(each_speedup(run, baseline, variant, case))


def each_speedup(run: Run, baseline: str, variant: str, case: Case) -> Iterator[tuple[str, Speedup]]:
    """Yield those speedups one by one, with their metrics' names, for a caller that may need only the first."""
    alpha = paired_alpha(run.experiment)
    unrenewed = normal_reach(_unrenewed_deviation(run, baseline, variant), alpha)
    trusts_steps = not steps_disagree(run, baseline, variant, case)
    for metric in _metrics(run, baseline, variant, case):
        speedup = _from_steps(run, baseline, variant, case, metric, alpha) if trusts_steps else None
        if not (speedup and speedup.overall.reach):
            speedup = _from_trials(run, baseline, variant, case, metric, alpha) or speedup
        if speedup:
            yield metric.name, replace(speedup, overall=speedup.overall.widened(unrenewed))


def steps_disagree(run: Run, baseline: str, variant: str, case: Case) -> tuple[Metric, Speedup, Speedup] | None:
    """Find a metric by which steps and whole trials give different speedups, with the two of them.

    Pausing has then changed one variant's speed more than the other's.
    """
    alpha = paired_alpha(run.experiment) / _CHECK_STRICTNESS
    for metric in _metrics(run, baseline, variant, case) if run.stepped_trials(variant, case) else ():
        by_steps = _from_steps(run, baseline, variant, case, metric, alpha)
        by_trials = _from_trials(run, baseline, variant, case, metric, alpha)
        if by_steps and by_trials and by_steps.overall.is_apart_from(by_trials.overall):
            return metric, by_steps, by_trials
    return None


def _metrics(run: Run, baseline: str, variant: str, case: Case) -> list[Metric]:
    first, second = run.trials(baseline, case), run.trials(variant, case)
    return comparable(run.experiment.command, first, second) if first and second else []


def _from_steps(run: Run, baseline: str, variant: str, case: Case, metric: Metric, alpha: float) -> Speedup | None:
    first, second = run.stepped_trials(baseline, case), run.stepped_trials(variant, case)
    return stepped(metric, first, second, alpha, by_place=run.header.format > 2)  # Older files keep their figures.


def _from_trials(run: Run, baseline: str, variant: str, case: Case, metric: Metric, alpha: float) -> Speedup | None:
    first, second = run.trials(baseline, case), run.trials(variant, case)
    alone = any(trial.alone for trial in second)
    return paired(log_speeds(metric.name, first), log_speeds(metric.name, second), alpha, alone)


def _unrenewed_deviation(run: Run, baseline: str, variant: str) -> float:
    """The part of a ratio that is the same in every round. Forks of one process have none."""
    starts = [run.starts.get(name, []) for name in (baseline, variant)]
    if objects := sum(any(start.in_caller for start in own) for own in starts):
        return OBJECT_DEVIATION * sqrt(2) if objects == 2 else PROCESS_DEVIATION
    first, second = ({start.fork_server for start in own} - {None} for own in starts)
    return 0.0 if first == second else FORK_SERVER_DEVIATION * sqrt(bool(first) + bool(second))

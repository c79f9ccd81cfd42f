"""When a case is precise enough. The size of a speedup plays no part, so stopping cannot favour one."""

from collections.abc import Callable, Sequence
from math import log

from tokenpace.records import Case, Run
from tokenpace.stats.intervals import median
from tokenpace.stats.multiplicity import paired_alpha
from tokenpace.stats.samples import Samples
from tokenpace.stats.speedups import paired


def precision_rule(run: Run) -> Callable[[Case, Sequence[str]], bool]:
    samples, alpha = Samples(run), paired_alpha(run)
    target = log(1 + run.header.plan["precision"])

    def is_precise(case: Case, variants: Sequence[str]) -> bool:
        estimates = []
        for metric in samples.metrics.judged:
            first, *others = (samples.log_speeds(name, case, metric) for name in variants)
            speedups = (paired(first, other, alpha) for other in others)
            estimates += [speedup.sampling for speedup in speedups if speedup]
            if first and not others:
                estimates.append(median(list(first.values())))
        return all(one.half_width is not None and one.half_width <= target for one in estimates)

    return is_precise

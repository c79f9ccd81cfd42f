"""The error rate of each interval, when a run gives many."""

from collections.abc import Sequence

from tokenpace.metrics.table import METRICS
from tokenpace.records import Case, Run
from tokenpace.stats.intervals import ALPHA


def shared_alpha(run: Run, cases: Sequence[Case], pairs: int) -> float:
    """Bonferroni's share of 5%, so that all of a run's intervals hold together at 95%."""
    judged = METRICS[run.header.command].judged
    undefined = sum(case.generation_tokens == 1 for case in cases) * len({"decode_tps", "tpot_ms"} & {*judged})
    return ALPHA / max(1, pairs * (len(cases) * len(judged) - undefined))


def paired_alpha(run: Run) -> float:
    return shared_alpha(run, run.header.cases, len(run.header.variants) - 1)

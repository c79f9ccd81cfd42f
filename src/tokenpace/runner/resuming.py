"""Saves what a resumed run changes. The policy then measures whatever is missing."""

from tokenpace.metrics.failures import row_failure
from tokenpace.plan.options import Plan
from tokenpace.records import Header, Retry, Run
from tokenpace.records.quality import Rescore
from tokenpace.records.terms import Terms
from tokenpace.results.writing import Results


def record_changes(plan: Plan, header: Header, results: Results) -> None:
    """Save a new budget, new gates and prices, and the rows and scores that are to be tried again."""
    run = results.run
    if header.budget != run.budget:
        results.add(header.budget)
    if (terms := Terms.of(header.experiment)) != Terms.of(run.experiment):
        results.add(terms)
    for retry in _retries(run, plan.retry_failed):
        results.add(retry)
    if plan.retry_failed:
        for name in [name for name, score in run.scores.items() if score.error]:
            results.add(Rescore(name))


def _retries(run: Run, retry_failed: bool) -> list[Retry]:
    """List the rows to measure again: those that lost a client or a node or, with --retry-failed, all that failed."""
    experiment = run.experiment
    rows = [(name, case) for case in experiment.cases for name in experiment.names]
    failed = [row for row in rows if (row_failure(run, *row) if retry_failed else run.has_lost_a_client(*row))]
    is_paired = len(experiment.names) > 1 and not (experiment.is_search or experiment.is_race)
    if experiment.command == "run" and not retry_failed:  # A node that died ended all the variants' trials at once.
        return [Retry(name, case, keeps_trials=True) for name, case in failed]
    if is_paired:
        # A speedup needs trials from the same stretch of time, so the case's other variants start afresh too.
        cases = {case for _, case in failed}
        failed = [(name, case) for name, case in rows if case in cases]
    return [Retry(name, case, keeps_trials=None if is_paired or retry_failed else True) for name, case in failed]

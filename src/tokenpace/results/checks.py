"""Checks of a saved record against those before it. What it must hold by itself is declared with its fields."""

from collections.abc import Iterable

from tokenpace.records import Budget, Case, Failure, Loaded, Record, Run, Trial, WarmUp
from tokenpace.records.profile import OperatorTimes, PartTimes
from tokenpace.records.quality import Score
from tokenpace.records.terms import Terms
from tokenpace.records.tuning import Final, Spent


def check_record(record: Record, run: Run) -> None:
    """Raise ValueError if a record cannot be the next one of this run."""
    is_tune = run.experiment.is_race
    match record:
        case Trial() | Score() if record.variant not in run.loaded:
            raise ValueError(f"the variant {record.variant!r} was never loaded")
        case Trial():
            _check_trial(record, run)
        case PartTimes() | OperatorTimes() if not run.trials(record.variant, record.case):
            raise ValueError("a profile is of a row that has no trial")
        case Loaded():
            _check_variants([record.variant], run)
        case Terms():
            _check_variants(record.prices, run)
        case Failure(case=Case() as case) | WarmUp(case=case) if run.experiment.is_search:
            _check_case(case, run)
        case Budget() if is_tune and not record.budget:
            raise ValueError("a tune has no budget")
        case Spent() | Final() if not is_tune:
            raise ValueError("only a tune has such a record")
        case Spent():
            _check_variants(record.variants, run)
        case Final():
            _check_finalists(record.variants, run)


def _check_variants(names: Iterable[str], run: Run) -> None:
    for name in names:
        if name not in run.experiment.names:
            raise ValueError(f"the header has no variant {name!r}")


def _check_case(case: Case, run: Run) -> None:
    searched = run.header.experiment.cases if run.experiment.is_search else []
    if case not in run.experiment.case_numbers and not any(case == one.at_level(case.level) for one in searched):
        raise ValueError("the header has no such case")


def _check_trial(trial: Trial, run: Run) -> None:
    if not (trial.traces or run.has_earlier_parts(trial)):
        raise ValueError("a trial has no requests")
    _check_case(trial.case, run)
    # A search starts more clients by itself, up to one for each core.
    most_clients = max(run.experiment.options.get("clients", 1), run.environment["cores"] or 1)
    if any((trace.client or 0) >= most_clients for trace in trial.traces):
        raise ValueError("a request is from a client that the run did not have")


def _check_finalists(names: list[str], run: Run) -> None:
    raced = {trial.variant for trial in run.race.trials if not trial.turns}
    is_pair = len(set(names)) == len(names) <= 2
    if not (is_pair and names[:1] == run.experiment.names[:1] and set(names) <= raced):
        raise ValueError("a final is between the baseline and one other that raced")

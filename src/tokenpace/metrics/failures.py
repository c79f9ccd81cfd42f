"""Failed requests, and when they make a row a failure."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tokenpace.metrics.formulas import finished
from tokenpace.metrics.requests import Requests
from tokenpace.records import Case, Failure, Run, Trial
from tokenpace.records.trace import REFUSALS


def errors(trial: Trial) -> Iterator[str]:
    """Yield the errors of a trial's failed requests, in order."""
    sent = Requests.of(trial.traces)
    return (trace.error or "" for trace in sent.where(sent.is_error))


def failed_requests(trials: Iterable[Trial]) -> dict[str, int]:
    """Count the failed requests by cause, the commonest first."""
    causes = Counter[str]()
    for trial in trials:
        if "failures" not in trial.cache:
            trial.cache["failures"] = Counter(error.partition(":")[0] for error in errors(trial))
        if own := trial.cache["failures"]:
            causes.update(own)
    return dict(causes.most_common())


def causes_text(causes: dict[str, int]) -> str:
    return ", ".join(f"{cause}: {count:,}" for cause, count in causes.items())


def row_failure(run: Run, variant: str, case: Case) -> Failure | None:
    """Return why a row failed (it could not be measured, or too many requests failed), or None if it did not."""
    if failure := run.failure(variant, case):
        return failure
    trials = run.shown_trials(variant, case)
    causes, sent = failed_requests(trials), sum(len(finished(trial)) for trial in trials)
    failed = sum(causes.values())
    if not failed or (failed < sent and failed <= run.experiment.options.get("max_error_rate", 0) * sent):
        return None
    return Failure(variant, case, "error", failures_text(trials))


def failures_text(trials: Sequence[Trial]) -> str:
    """Say how many of these trials' requests failed, and why."""
    causes, sent = failed_requests(trials), sum(len(finished(trial)) for trial in trials)
    first = next(error for trial in trials for error in errors(trial))
    return f"{sum(causes.values()):,} of {sent:,} requests failed ({causes_text(causes)}). The first was {first}"


def was_only_refused(trial: Trial) -> bool:
    """Return whether requests failed and either the client gave up or the server rejected them all as overload."""
    causes = failed_requests([trial])
    refused = sum(causes.get(f"HTTP {status}", 0) for status in REFUSALS)
    return bool(causes) and ("gave_up" in trial.readings or refused == len(trial.traces))

"""A run's trials as numbers, each worked out once."""

from math import log

from tokenpace.metrics.table import METRICS, lower_is_faster, of_trial
from tokenpace.records import Case, Run, Trial


class Samples:
    """Keeps up with a run that is still growing."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.metrics = METRICS[run.header.command]
        self.sweeps_batches = len({case.batch_size for case in run.header.cases}) > 1
        self._known: dict[tuple[str, Case, str], list[float | None]] = {}

    def by_trial(self, variant: str, case: Case, metric: str) -> list[tuple[Trial, float]]:
        trials = self.run.trials(variant, case)
        known = self._known.setdefault((variant, case, metric), [])
        known += [of_trial(metric, trial) for trial in trials[len(known) :]]
        return [(trial, value) for trial, value in zip(trials, known, strict=True) if value is not None]

    def values(self, variant: str, case: Case, metric: str) -> list[float]:
        return [value for _, value in self.by_trial(variant, case, metric)]

    def log_speeds(self, variant: str, case: Case, metric: str) -> dict[tuple[int, int], float]:
        """By round and index, on a scale where more is faster and differences are ratios."""
        sign = -1 if lower_is_faster(metric) else 1
        pairs = self.by_trial(variant, case, metric)
        return {(trial.round, trial.index): sign * log(value) for trial, value in pairs if value > 0}

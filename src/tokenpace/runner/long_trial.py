"""A load test's trial, whose requests are saved as they finish, so that Ctrl-C or a crash does not lose them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from tokenpace.errors import InputError, MeasureError
from tokenpace.metrics.slo import Slo
from tokenpace.records import Job, Trace, Trial
from tokenpace.worker.handle import Worker


class LongTrial:
    def __init__(self, worker: Worker, job: Job, save: Callable[[Trial], None], must_meet: Slo | None) -> None:
        """With `must_meet`, the trial starts no more requests once it has clearly missed those limits."""
        self._worker, self._job, self._save, self._must_meet = worker, job, save, must_meet
        self._saved = 0
        self._misses = Counter[str]()

    def run(self) -> None:
        try:
            trial = self._worker.run(self._job, self._watch)
        except KeyboardInterrupt:
            self._save_the_rest(self._aborted())
            raise
        except MeasureError:
            self._save_the_rest(self._worker.so_far())
            raise
        self._save_the_rest(trial)

    def _aborted(self) -> Trial:
        try:
            return self._worker.abort()
        except (MeasureError, InputError, KeyboardInterrupt):  # A second Ctrl-C does not wait for the rest.
            return self._worker.so_far()

    def _watch(self, finished: list[Trace]) -> None:
        self._save_the_rest(self._worker.so_far())
        if slo := self._must_meet:
            case = self._job.case
            still_opening = max(0, slo.opening(case) - (self._saved - len(finished)))
            self._misses += slo.misses(finished[still_opening:])
            turns = 1 + len(self._job.requests[0].later_turns or ()) if finished[0].turn else 1
            if slo.is_hopeless(self._misses, self._saved, len(self._job.requests) * turns, case):
                self._must_meet = None
                self._worker.drain()

    def _save_the_rest(self, trial: Trial) -> None:
        rest, self._saved = trial.traces[self._saved :], len(trial.traces)
        has_news = rest and any(trace.end != "unfinished" for trace in trial.traces)
        if has_news or not trial.partial:
            self._save(replace(trial, traces=rest))

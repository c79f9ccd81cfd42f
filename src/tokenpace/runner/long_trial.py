"""A load test's trial, whose requests are saved as they finish, so that Ctrl-C or a crash does not lose them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from tokenpace.errors import InputError, MeasureError
from tokenpace.metrics.slo import Slo
from tokenpace.pauses import uninterrupted
from tokenpace.records import Job, Trace, Trial
from tokenpace.worker.handle import Worker


class LongTrial:
    """Runs one job, and saves it in parts. With `must_meet`, it ends early once it has clearly missed those limits."""

    def __init__(self, worker: Worker, job: Job, save: Callable[[Trial], None], must_meet: Slo | None) -> None:
        self._worker, self._job, self._save, self._must_meet = worker, job, save, must_meet
        self._seen = 0
        self._misses = Counter[str]()
        self._unsaved: list[Trace] = []
        self._has_any_finished = False

    def run(self) -> None:
        try:
            rest = self._worker.run(self._job, self._watch)
        except KeyboardInterrupt:
            self._save_part(self._aborted())
            raise
        except MeasureError:
            self._save_part(self._worker.so_far())
            raise
        self._save_part(rest)

    def _aborted(self) -> Trial:
        self._must_meet = None
        try:
            return self._worker.abort()
        except (MeasureError, InputError, KeyboardInterrupt):  # A second Ctrl-C does not wait for the rest.
            return self._worker.so_far()

    def _watch(self, part: Trial) -> None:
        self._save_part(part)
        if slo := self._must_meet:
            case, finished = self._job.case, part.traces
            still_opening = max(0, slo.opening(case) - self._seen)
            self._seen += len(finished)
            self._misses += slo.misses(finished[still_opening:])
            turns = 1 + len(self._job.requests[0].later_turns or ()) if finished[0].turn else 1
            if slo.is_hopeless(self._misses, self._seen, len(self._job.requests) * turns, case):
                self._must_meet = None
                self._worker.drain()

    def _save_part(self, part: Trial) -> None:
        """Save some requests. A trial that is cut short before any has finished leaves no record."""
        self._unsaved += part.traces
        self._has_any_finished |= any(trace.end != "unfinished" for trace in part.traces)
        if (self._unsaved and self._has_any_finished) or not part.partial:
            with uninterrupted():
                traces, self._unsaved = self._unsaved, []
                self._save(replace(part, traces=traces))

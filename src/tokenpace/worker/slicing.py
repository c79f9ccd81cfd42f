"""Runs several workers' jobs at once, in alternating time slices."""

from collections import deque
from collections.abc import Sequence

from tokenpace import pauses
from tokenpace.errors import InputError, MeasureError
from tokenpace.records import Job, Trial
from tokenpace.worker.handle import Worker


def run_in_slices(jobs: Sequence[tuple[Worker, Job]]) -> tuple[list[Trial], dict[str, InputError | MeasureError]]:
    """Give the workers time slices in rotation. Return the trials, and the error of each variant that failed.

    The order never changes within a trial (ABAB, not ABBA). A slice that follows another worker's starts with cold
    caches, so every slice must. If one worker fails, the others still finish, so that none is left stopped.

    Raises `SpannedPause` after Ctrl-Z, unless there is an error to return.
    """
    trials, errors, pauses_before = [], {}, pauses.count()
    queue: deque[tuple[Worker, Job | None]] = deque(jobs)
    while queue:
        worker, job = queue.popleft()
        try:
            if trial := worker.begin(job) if job else worker.run_next_slice():
                trials.append(trial)
            else:
                queue.append((worker, None))
        except pauses.SpannedPause:
            continue
        except (InputError, MeasureError) as error:
            errors[worker.variant] = error
    if pauses.count() == pauses_before:
        return trials, errors
    if errors:
        return [], errors
    raise pauses.SpannedPause

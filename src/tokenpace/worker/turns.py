"""Running several workers' jobs interleaved."""

from collections import deque
from collections.abc import Sequence

from tokenpace.errors import InputError, MeasureError
from tokenpace.records import Job, Trial
from tokenpace.worker.handle import Worker


def take_turns(jobs: Sequence[tuple[Worker, Job]]) -> tuple[list[Trial], dict[str, InputError | MeasureError]]:
    """Give each worker a turn, round and round. Return the trials, and the error of each variant that failed.

    The order never changes within a trial (ABAB, not ABBA). A turn that follows another worker's starts with cold
    caches, so every turn must. If one worker fails, the others still finish, so that none is left stopped.
    """
    trials, errors = [], {}
    queue: deque[tuple[Worker, Job | None]] = deque(jobs)
    while queue:
        worker, job = queue.popleft()
        try:
            if trial := worker.begin(job) if job else worker.take_turn():
                trials.append(trial)
            else:
                queue.append((worker, None))
        except (InputError, MeasureError) as error:
            errors[worker.variant] = error
    return trials, errors

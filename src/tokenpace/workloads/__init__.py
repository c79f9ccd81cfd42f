"""The job of each trial. A workload is a module whose `create(plan, run, source, notify)` returns a `Workload`."""

from collections.abc import Callable
from typing import Protocol

from tokenpace.errors import MeasureError
from tokenpace.prompts.dataset import Dataset
from tokenpace.prompts.traffic_trace import TrafficTrace
from tokenpace.records import Case, Job, Notice
from tokenpace.worker.handle import Worker

Notify = Callable[[Notice], None]
Source = Dataset | TrafficTrace  # the user's own prompts or traffic

MAX_PROMPT_TOKENS = 1 << 27  # a GiB of token ids, before any model has seen them


class Workload(Protocol):
    def job(self, worker: Worker, case: Case, key: str) -> Job:
        """Make a trial's job for this worker. Jobs with the same `key` have the same prompts."""

    def warm_ups(self, worker: Worker, case: Case, key: str, count: int) -> list[Job]:
        """Make the untimed jobs that come before a worker's first trial of a case."""


def check_batch_tokens(prompt_tokens: int) -> None:
    """Refuse a batch that would fill the memory just by being built."""
    if prompt_tokens > MAX_PROMPT_TOKENS:
        message = f"{prompt_tokens:,} prompt tokens at once is past tokenpace's limit of {MAX_PROMPT_TOKENS:,}"
        raise MeasureError("out_of_memory", message)

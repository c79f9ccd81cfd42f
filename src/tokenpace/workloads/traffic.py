"""The workload of `load`: what a trial's requests are, and when each is sent."""

from collections.abc import Sequence
from math import ceil
from random import Random

from tokenpace.errors import MeasureError
from tokenpace.plan.options import LoadPlan
from tokenpace.prompts.chats import Prefixed
from tokenpace.prompts.salt import SALT_TOKENS, Salted, with_sharing
from tokenpace.prompts.synthetic import Cycle
from tokenpace.prompts.traffic_trace import TrafficTrace
from tokenpace.records import Case, Job, Request, Run, notice
from tokenpace.worker.handle import Worker
from tokenpace.workloads import Notify, Source, Workload, sizing
from tokenpace.workloads.dataset import DatasetWorkload
from tokenpace.workloads.replay import Replay
from tokenpace.workloads.server_prompts import ServerPrompts

MAX_REQUESTS = 10_000_000


def arrivals(count: int, rate: float, kind: str, seed: str) -> list[float]:
    """Return the time at which each request is due, in seconds from the start.

    Poisson arrivals are drawn given their count, so that every trial offers the same load.
    """
    if kind == "constant":
        return [number / rate for number in range(count)]
    random = Random(seed)
    return [0.0, *sorted(random.uniform(0, count / rate) for _ in range(count - 1))]


def create(plan: LoadPlan, run: Run, source: Source | None, notify: Notify) -> Workload:
    if isinstance(source, TrafficTrace):
        return Replay(source, ServerPrompts(plan, run), notify)
    return Traffic(plan, run, DatasetWorkload(plan, source, notify) if source else None, notify)


class Traffic:
    """Makes load-test jobs from synthetic prompts or a data set, at a fixed concurrency or arrival rate."""

    def __init__(self, plan: LoadPlan, run: Run, dataset: DatasetWorkload | None, notify: Notify) -> None:
        self._plan = plan
        self._run = run
        self._dataset = dataset
        self._notify = notify
        self._prompts = ServerPrompts(plan, run)
        self._template_args = dataset.template_args if dataset else {}
        # Cached so that paired trials get the same work, although each trial changes what would be chosen next.
        self._first_rows: dict[tuple[Case, str], int] = {}
        self._counts: dict[tuple[Case, str], int] = {}
        self._rows: dict[tuple[str, Case], list[Request]] = {}

    def warm_ups(self, worker: Worker, case: Case, key: str, count: int) -> list[Job]:
        requests = self._prompts.warm_up(worker, case, key, count)
        return [Job(case, requests, template_args=self._template_args)] if count else []

    def job(self, worker: Worker, case: Case, key: str) -> Job:
        plan, rows = self._plan, self._dataset_rows(worker, case)
        duration = None if case.rate else plan.duration
        count = MAX_REQUESTS if duration else self._count(worker, case, key, rows)
        if count > MAX_REQUESTS:
            raise MeasureError("error", f"{count:,} requests in one trial is past the limit of {MAX_REQUESTS:,}")
        if rows and plan.turns and not any(row.later_turns for row in rows) and plan.turns != 1:
            self._notify(notice("no_effect.turns"))
        return Job(
            case,
            self._cycled(worker, rows, case, key, count) if rows else self._prompts.requests(worker, case, key, count),
            plan.ignore_eos or not rows,
            arrivals(count, case.rate, plan.arrivals, f"{plan.seed}/{case}/{key}") if case.rate else None,
            duration,
            template_args=self._template_args,
            think_time=plan.think_time,
            stagger=self._stagger(case),
            salt_tokens=SALT_TOKENS if rows and self._prompts.is_salted else 0,
        )

    def _dataset_rows(self, worker: Worker, case: Case) -> list[Request] | None:
        """Return the data set's rows as requests, if there is one. They are the same at every level of load."""
        key = (worker.variant, case.at_level(None))
        if self._dataset and key not in self._rows:
            self._rows[key] = with_sharing(self._dataset.requests(worker, case))
        return self._rows.get(key)

    def _count(self, worker: Worker, case: Case, key: str, rows: Sequence[Request] | None) -> int:
        """Return how many requests, or conversations, a trial has."""
        plan, run = self._plan, self._run
        if plan.requests:
            return plan.requests
        if case.rate and plan.duration:
            return max(1, round(case.rate * plan.duration))
        if plan.samples == "batch":
            return case.concurrency or 1
        if plan.find:  # Each variant has a search of its own, and a probe's size follows from its level.
            return sizing.next_count(plan, run, [worker.variant], case, sizing.usual_count(plan, run, case))
        if (case, key) not in self._counts:
            first = sizing.usual_count(plan, run, case)
            if rows:  # One pass, unless it has too few rows to give every user a request.
                first = len(rows) * (ceil(first / len(rows)) if len(rows) < (case.concurrency or 0) else 1)
            self._counts[case, key] = sizing.next_count(plan, run, run.working(case), case, first)
        return self._counts[case, key]

    def _stagger(self, case: Case) -> float:
        """Return the seconds over which users start: one request plus the think time, or 0 with no think time."""
        think_time = self._plan.think_time
        return think_time + sizing.lone_request_seconds(self._run, case) if think_time else 0

    def _cycled(self, worker: Worker, rows: list[Request], case: Case, key: str, count: int) -> Sequence[Request]:
        """Return `count` requests that cycle through the rows, from where the last trial stopped."""
        rows_sent = max(map(self._run.requests_sent, self._run.experiment.names))
        requests: Sequence[Request] = Cycle(rows, self._first_rows.setdefault((case, key), rows_sent), count)
        if self._prompts.is_salted:
            requests = Salted(requests, self._prompts.new_seed(worker, case, key), rows)
        elif self._prompts.variants_share_a_server:
            self._notify(notice("cached_prompt.shared_server"))
        elif rows_sent + (0 if self._plan.duration and not case.rate else count) > len(rows):
            self._notify(notice("cached_prompt.repeated"))
        prefixes = self._prompts.prefixes(worker, case)
        return Prefixed(requests, prefixes) if prefixes else requests

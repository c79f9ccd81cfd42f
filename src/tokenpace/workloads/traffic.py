"""The workload of `load`: how many requests a trial has, and when each is sent."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from tokenpace.errors import MeasureError
from tokenpace.plan.options import LoadPlan
from tokenpace.prompts.dataset import Dataset
from tokenpace.prompts.synthetic import Cycle, SyntheticRequests
from tokenpace.records import Case, Job, Request, Run, notice
from tokenpace.worker.handle import Worker
from tokenpace.workloads import Notify, Workload
from tokenpace.workloads.dataset import DatasetWorkload

MAX_REQUESTS = 10_000_000
_LEAST_REQUESTS = 8
_WAVES = 4
_OPEN_LOOP_SECONDS = 10
_WARM_UP_TOKENS = 64


def arrivals(count: int, rate: float, kind: str, seed: str) -> list[float]:
    """When each request is due, in seconds from the start.

    Poisson arrivals are drawn given their count, so that every trial offers the same load.
    """
    if kind == "constant":
        return [number / rate for number in range(count)]
    random = Random(seed)
    return [0.0, *sorted(random.uniform(0, count / rate) for _ in range(count - 1))]


def create(plan: LoadPlan, run: Run, dataset: Dataset | None, notify: Notify) -> Workload:
    return Traffic(plan, run, DatasetWorkload(plan, dataset, notify) if dataset else None, notify)


class Traffic:
    def __init__(self, plan: LoadPlan, run: Run, dataset: DatasetWorkload | None, notify: Notify) -> None:
        self._plan = plan
        self._run = run
        self._dataset = dataset
        self._notify = notify
        self._template_args = dataset.template_args if dataset else {}
        self._first_rows: dict[tuple[Case, str], int] = {}
        # A server outlives a run and remembers its prompts, so they are new each run unless seeded on purpose.
        self._seed = str(plan.seed) if "seed" in plan.model_fields_set else run.environment["date"]
        # Nor may one variant find another's prompts in the cache, so those that share a server are numbered.
        servers = [_address(variant.settings.get("url")) for variant in run.experiment.variants]
        self._number_at_server = {
            name: servers[:place].count(server) if server else 0
            for place, (name, server) in enumerate(zip(run.experiment.names, servers, strict=True))
        }

    def warm_ups(self, worker: Worker, case: Case, key: str, count: int) -> list[Job]:
        # Synthetic even beside a data set, whose rows would then be in the server's cache.
        sized = replace(case, prompt_tokens=case.prompt_tokens or _WARM_UP_TOKENS)
        requests = self._synthetic(worker, sized, key, count)
        return [Job(case, requests, template_args=self._template_args)] if count else []

    def job(self, worker: Worker, case: Case, key: str) -> Job:
        plan, rows = self._plan, self._dataset.requests(worker, case) if self._dataset else None
        duration = None if case.rate else plan.duration
        count = MAX_REQUESTS if duration else self._count(case, rows)
        if count > MAX_REQUESTS:
            raise MeasureError("error", f"{count:,} requests in one trial is past the limit of {MAX_REQUESTS:,}")
        if count < (case.concurrency or 0):
            self._notify(notice("few_requests.concurrency", count=count, concurrency=case.concurrency))
        due = arrivals(count, case.rate, plan.arrivals, f"{plan.seed}/{case}/{key}") if case.rate else None
        requests = self._cycled(rows, case, key, count) if rows else self._synthetic(worker, case, key, count)
        return Job(case, requests, plan.ignore_eos or not rows, due, duration, template_args=self._template_args)

    def _count(self, case: Case, rows: Sequence[Request] | None) -> int:
        """How many requests a trial has."""
        if self._plan.requests:
            return self._plan.requests
        if case.rate and self._plan.duration:
            return max(1, round(case.rate * self._plan.duration))
        if rows:
            return (case.concurrency or 1) if self._plan.samples == "batch" else len(rows)
        usual = round(case.rate * _OPEN_LOOP_SECONDS) if case.rate else _WAVES * (case.concurrency or 1)
        return max(_LEAST_REQUESTS, usual)

    def _synthetic(self, worker: Worker, case: Case, key: str, count: int) -> Sequence[Request]:
        assert case.prompt_tokens and case.generation_tokens
        seed = f"{self._seed}/{self._number_at_server[worker.variant]}/{case}/{key}"
        return SyntheticRequests(worker.alphabet, seed, count, case.prompt_tokens, case.generation_tokens)

    def _cycled(self, rows: list[Request], case: Case, key: str, count: int) -> Sequence[Request]:
        """So many of the rows, from where the last trial stopped."""
        rows_sent = max(map(self._run.requests_sent, self._run.experiment.names))
        if any(self._number_at_server.values()):
            self._notify(notice("cached_prompt.shared_server"))
        return Cycle(rows, self._first_rows.setdefault((case, key), rows_sent), count)


def _address(url: str | None) -> str | None:
    """The host and port, however the URL was spelled."""
    if not url:
        return None
    authority = url.rpartition("://")[2].partition("/")[0]
    return authority.rpartition("@")[2].lower().replace("localhost", "127.0.0.1")

"""The job of each trial of a load test: how many requests, and when."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random

from tokenpace.errors import MeasureError
from tokenpace.plan.options import LoadPlan
from tokenpace.prompts.synthetic import Cycle, SyntheticRequests
from tokenpace.records import Case, Job, Notice, Request, Run
from tokenpace.runner.workloads import Real
from tokenpace.worker.handle import Worker

MAX_REQUESTS = 10_000_000
_LEAST_REQUESTS = 8
_WAVES = 4
_OPEN_LOOP_SECONDS = 10
_WARM_UP_TOKENS = 64
_SHARED = Notice("cached_prompt", "Variants sent the same rows to one server, whose cache may favour the later.")


def arrivals(count: int, rate: float, kind: str, seed: str) -> list[float]:
    """Seconds from the start. Poisson arrivals are drawn given their count, so every trial offers the same load."""
    if kind == "constant":
        return [number / rate for number in range(count)]
    random = Random(seed)
    return [0.0, *sorted(random.uniform(0, count / rate) for _ in range(count - 1))]


class Traffic:
    def __init__(self, plan: LoadPlan, run: Run, real: Real | None, notify: Callable[[Notice], None]) -> None:
        self._plan = plan
        self._real = real
        self._notify = notify
        self._offsets: dict[tuple[Case, str], int] = {}
        self._run, header = run, run.header
        # A server outlives a run and remembers its prompts, so they are new each run unless seeded on purpose.
        seed = str(plan.seed) if "seed" in plan.model_fields_set else header.environment["date"]
        urls = [_address(variant.settings.get("url")) for variant in header.variants]
        self._seeds = {
            variant.name: f"{seed}/{urls[:number].count(url) if url else 0}"  # nor may two variants share a cache
            for number, (variant, url) in enumerate(zip(header.variants, urls, strict=True))
        }

    def warm_ups(self, variant: str, worker: Worker, case: Case, key: str, count: int) -> list[Job]:
        # Synthetic even beside a data set, whose rows would then be in the server's cache.
        sized = replace(case, prompt_tokens=case.prompt_tokens or _WARM_UP_TOKENS)
        return [Job(case, self._synthetic(variant, worker, sized, key, count))] if count else []

    def job(self, variant: str, worker: Worker, case: Case, key: str) -> Job:
        plan, rows = self._plan, self._real.requests(variant, worker, case) if self._real else None
        is_endless = bool(plan.duration and not case.rate)
        count = MAX_REQUESTS if is_endless else self._count(case, rows)
        if count > MAX_REQUESTS:
            raise MeasureError("error", f"{count:,} requests in one trial is past the limit of {MAX_REQUESTS:,}")
        if count < (case.concurrency or 0):
            message = f"{count:,} requests cannot keep {case.concurrency:,} under way: raise --requests."
            self._notify(Notice("few_requests", message))
        due = arrivals(count, case.rate, plan.arrivals, f"{plan.seed}/{case}/{key}") if case.rate else None
        requests = self._cycled(rows, case, key, count) if rows else self._synthetic(variant, worker, case, key, count)
        return Job(
            case,
            requests,
            plan.ignore_eos or not rows,
            due,
            plan.duration if is_endless else None,
            template_args=self._real.template_args if self._real else {},
        )

    def _count(self, case: Case, rows: Sequence[Request] | None) -> int:
        if self._plan.requests:
            return self._plan.requests
        if case.rate and self._plan.duration:
            return max(1, round(case.rate * self._plan.duration))
        if rows:
            return (case.concurrency or 1) if self._plan.samples == "batch" else len(rows)
        return max(
            _LEAST_REQUESTS, round(case.rate * _OPEN_LOOP_SECONDS) if case.rate else _WAVES * (case.concurrency or 1)
        )

    def _synthetic(self, variant: str, worker: Worker, case: Case, key: str, count: int) -> Sequence[Request]:
        assert case.prompt_tokens and case.generation_tokens
        seed = f"{self._seeds[variant]}/{case}/{key}"
        return SyntheticRequests(worker.ready.alphabet, seed, count, case.prompt_tokens, case.generation_tokens)

    def _cycled(self, rows: list[Request], case: Case, key: str, count: int) -> Sequence[Request]:
        """Each trial goes on where the last one stopped."""
        if (case, key) not in self._offsets:
            self._offsets[case, key] = max(map(self._run.requests_sent, self._seeds))
        if any(not seed.endswith("/0") for seed in self._seeds.values()):
            self._notify(_SHARED)
        return Cycle(rows, self._offsets[case, key], count)


def _address(url: str | None) -> str | None:
    """The host and port, however the URL was spelled."""
    return url and url.rpartition("://")[2].partition("/")[0].rpartition("@")[2].lower().replace(
        "localhost", "127.0.0.1"
    )

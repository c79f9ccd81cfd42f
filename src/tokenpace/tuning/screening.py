"""A candidate's first trial in a tune, made so that one which is far too slow costs little."""

from dataclasses import replace
from itertools import islice
from math import inf

from tokenpace.errors import MeasureError
from tokenpace.records import Job
from tokenpace.runner.executor import Executor
from tokenpace.tuning.costs import may_compile
from tokenpace.tuning.policy import Screening
from tokenpace.tuning.standings import TOO_SLOW
from tokenpace.worker.handle import Worker

_PROBE_TOKENS = 4
_PROBE_SHARE = 8  # The probe has one part in so many of each prompt.
_COMPILING_TRIES = 3


def inspect(executor: Executor, screening: Screening) -> None:
    """Give a candidate its first trial, unless its weights alone are over --max-memory."""
    (name,), case = screening.variants, screening.case
    executor.display.stage(screening.title)
    with executor.recovery(name, case):
        worker = executor.pool.worker(name)
        if (worker.loaded.weights_bytes or 0) <= screening.most_weights:
            job = executor.workload.job(worker, case, "screening")
            _warm_up(executor, screening, worker, job)
            _run_trial(executor, screening, worker, job)


def _warm_up(executor: Executor, screening: Screening, worker: Worker, job: Job) -> None:
    """Warm a worker up. On a CPU a few tokens are enough, unless it compiles."""
    seconds = screening.warm_up_seconds
    executor.pool.time_limit.allow(seconds, _complaint(screening, f"its warm-up took over {seconds:,.0f} s"))
    is_brief = worker.loaded.pausing == "fair" and not may_compile(worker.loaded.settings)
    if is_brief and job.ignore_eos and screening.trial_seconds < inf:
        _refuse_if_hopeless(screening, worker, job)
    for warm_up in executor.workload.warm_ups(worker, job.case, "warm-up/screening", max(1, executor.plan.warmup)):
        executor.run_untimed(worker, warm_up.cut_to(_PROBE_TOKENS) if is_brief else warm_up)


def _refuse_if_hopeless(screening: Screening, worker: Worker, job: Job) -> None:
    """Fail a candidate if a sliver of the work shows that the whole would take too long.

    The first run of anything may be slow, so it takes two to condemn it.
    """
    batch = list(islice(job.requests, job.case.batch_size or 1))
    short = [replace(one, prompt=one.ids[: max(1, len(one.ids) // _PROBE_SHARE)]) for one in batch]
    probe, tokens = replace(job, requests=short).cut_to(_PROBE_TOKENS), max(one.max_tokens for one in batch)

    def projected() -> float:
        trace = worker.run(probe).traces[0]
        if trace.generated_tokens < 2:
            return 0
        step = (trace.ticks[-1] - trace.ticks[0]) / (trace.generated_tokens - 1)
        # Any pass takes about as long as a step. Only the rest of prefill grows with the prompt.
        growing = max(0.0, trace.ticks[0] - trace.start - step)
        return growing * len(batch[0].ids) / len(short[0].ids) + step * tokens

    if projected() > screening.trial_seconds and (seconds := projected()) > screening.trial_seconds:
        raise MeasureError("timeout", _complaint(screening, f"a trial would take about {seconds:,.0f} s"))


def _run_trial(executor: Executor, screening: Screening, worker: Worker, job: Job) -> None:
    seconds = screening.trial_seconds
    executor.pool.time_limit.allow(seconds, _complaint(screening, f"its trial took over {seconds:,.0f} s"))
    for trial in executor.without_compiling(lambda: [worker.run(job)], _COMPILING_TRIES):
        executor.results.add(replace(trial, round=screening.round.label, alone=True))


def _complaint(screening: Screening, fact: str) -> str:
    return TOO_SLOW + fact if screening.is_paced else f"{fact}, more than its share of --budget"

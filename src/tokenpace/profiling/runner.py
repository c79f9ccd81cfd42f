"""Runs profiled jobs. What comes of them is saved in records of its own, and never as a trial."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenpace import pauses
from tokenpace.errors import InputError, MeasureError
from tokenpace.plan.options import Plan
from tokenpace.policies.actions import TrialAction
from tokenpace.profiling.policy import Profiling, next_action
from tokenpace.records import Case, Experiment, Job, Notice, Trial, notice
from tokenpace.records.profile import OperatorTimes, PartTimes
from tokenpace.results.replacing import replacing
from tokenpace.runner.backend import RunnerHooks, Work, follow_policy
from tokenpace.runner.executor import Executor
from tokenpace.worker.handle import Worker
from tokenpace.worker.slicing import run_in_slices

_TIMING = "tokenpace.engines.transformers.profiling.timing"
_TRACING = "tokenpace.engines.transformers.profiling.tracing"
_LONGEST_NAME = 60


def _follow(executor: Executor, work: Work) -> None:
    follow_policy(executor, replace(work, policy=next_action))


def _inspect(executor: Executor, inspection: Profiling) -> None:
    """Profile one job of each of the variants."""
    action = inspection.action
    if not executor.warm(action):
        return
    executor.display.detail("tracing operators" if inspection.by_operator else "profiling")
    if action.turns:
        _time_in_turns(executor, action)
        return
    for name in action.variants:
        with executor.recovery(name, action.case):
            (_trace if inspection.by_operator else _time)(executor, executor.pool.worker(name), action)


def _attached(executor: Executor, worker: Worker, action: TrialAction) -> Job:
    """Ready a worker for a profiled job, and return the job. From one to the next, the other steps are profiled."""
    job = replace(executor.workload.job(worker, action.case, action.prompts_key), turns=action.turns)
    worker.inspect(_TIMING, "attach", action.case, (action.round.number + action.index) % 2)
    return job


@contextmanager
def _detaching_after_a_pause(workers: list[Worker], action: TrialAction) -> Iterator[None]:
    try:
        yield
    except pauses.SpannedPause:
        for worker in workers:
            worker.inspect(_TIMING, "detach", action.case)
        raise


def _time(executor: Executor, worker: Worker, action: TrialAction) -> None:
    time.sleep(executor.plan.delay)
    with _detaching_after_a_pause([worker], action):
        trial = worker.run(_attached(executor, worker, action))
    executor.results.add(_detached(worker, trial, action))


def _time_in_turns(executor: Executor, action: TrialAction) -> None:
    """Profile the variants as they take turns within the job."""
    time.sleep(executor.plan.delay)
    jobs = []
    for name in action.variants:
        with executor.recovery(name, action.case):
            worker = executor.pool.worker(name)
            jobs.append((worker, _attached(executor, worker, action)))
    with _detaching_after_a_pause([worker for worker, _ in jobs], action):
        trials, errors = run_in_slices(jobs)
    for name in {worker.variant for worker, _ in jobs} - {trial.variant for trial in trials} - errors.keys():
        executor.pool.stop(name)  # Its job was paused while another failed, and it is still attached.
    for trial in trials:
        with executor.recovery(trial.variant, action.case):
            executor.results.add(_detached(executor.pool.worker(trial.variant), trial, action))
    executor.recover_from(errors, action.case)


def _detached(worker: Worker, trial: Trial, action: TrialAction) -> PartTimes:
    times: PartTimes = worker.inspect(_TIMING, "detach", action.case)
    if trial.compile_s:  # The trial of the same job has just compiled all that it needs.
        raise MeasureError("error", "cannot profile this model: timing its parts made torch compile it again")
    return replace(
        times,
        variant=worker.variant,
        round=action.round.label,
        index=action.index,
        alone=bool(action.round.alone),
        took_turns=bool(action.turns),
        cost_s=trial.cost_s,
    )


def _trace(executor: Executor, worker: Worker, action: TrialAction) -> None:
    """Trace the job that was last timed. If that fails, only the kinds of work are lost."""
    last = executor.run.part_times(worker.variant, action.case)[-1]
    action = replace(action, round=replace(action.round, label=last.round), index=last.index)
    job = executor.workload.job(worker, action.case, action.prompts_key)
    steps = max(one.step for one in last.passes if not one.batch)
    target = _trace_file(executor.plan, executor.run.experiment, worker.variant, action.case)
    with TemporaryDirectory() as folder:
        # torch says nothing when it cannot write a trace, so it writes one where it can, and that is then moved.
        scratch = target and str(Path(folder, target.name))
        try:
            if not executor.plan.warmup:
                worker.run(job)  # Only a job clears what the last case left behind, such as a larger static cache.
            with pauses.timed():
                times: OperatorTimes = worker.inspect(_TRACING, "trace", job, steps, scratch)
        except MeasureError as error:
            executor.pool.stop(worker.variant)
            cause = f"{executor.redactor.text(error.message).rstrip('.')}."
            executor.results.add(Notice("no_operators", {"where": str(action.case), "cause": cause}, worker.variant))
            times = OperatorTimes("", action.case, [], [])
        if target and scratch and times.passes:
            try:
                _move(scratch, target.expanduser(), executor.results.path)
                times = replace(times, perfetto=str(target))
            except (OSError, InputError) as error:
                cause = str(error.strerror if isinstance(error, OSError) else error)
                executor.results.add(notice("unsaved_trace", path=str(target), cause=cause))
    executor.results.add(replace(times, variant=worker.variant))


def _move(source: str, target: Path, results: Path) -> None:
    with Path(source).open("rb") as trace, replacing(target, [results]) as file:
        shutil.copyfileobj(trace, file)


def _trace_file(plan: Plan, experiment: Experiment, variant: str, case: Case) -> Path | None:
    """The file that --perfetto names or, where a run has several rows, that name with what tells the row apart."""
    # A resumed run may name another file than the one that it began with.
    if not (given := getattr(plan, "perfetto", None) or experiment.options.get("perfetto")):
        return None
    words = []
    if len(experiment.variants) > 1:
        # The number tells apart names that differ only in what a file's name cannot hold.
        words += [str(experiment.names.index(variant) + 1), re.sub(r"[^\w.]+", "-", variant, flags=re.ASCII)]
    if len(experiment.cases) > 1:
        words.append(re.sub(r"[^\w.]+", "-", str(case).replace(",", "")))
    stem, _, rest = given.rpartition(".json")
    return Path("-".join([stem, *(word[-_LONGEST_NAME:].strip("-") for word in words)]) + f".json{rest}")


HOOKS = RunnerHooks(follow=_follow, inspectors={"profiling": _inspect})

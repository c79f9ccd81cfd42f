"""Runs profiled jobs. What comes of them is saved in records of its own, and never as a trial."""

import re
import shutil
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenpace.errors import InputError, MeasureError
from tokenpace.policies.profiling import Profiling
from tokenpace.policies.step import Step
from tokenpace.records import Case, Experiment, Job, Trial, notice
from tokenpace.records.profile import OperatorTimes, PartTimes
from tokenpace.results.reading import is_results_file
from tokenpace.runner.executor import Executor
from tokenpace.worker.handle import Worker
from tokenpace.worker.turns import take_turns

_TIMING = "tokenpace.engines.transformers.profiling.timing"
_TRACING = "tokenpace.engines.transformers.profiling.tracing"
_LONGEST_NAME = 60


def inspect(executor: Executor, inspection: Profiling) -> None:
    step = inspection.step
    if not executor.warm(step):
        return
    executor.display.detail("tracing operators" if inspection.by_operator else "profiling")
    if step.turns:
        _time_in_turns(executor, step)
        return
    for name in step.variants:
        with executor.recovery(name, step.case):
            (_trace if inspection.by_operator else _time)(executor, executor.pool.worker(name), step)


def _attached(executor: Executor, worker: Worker, step: Step) -> Job:
    """Ready a worker for a profiled job, and return the job. From one to the next, the other steps are profiled."""
    job = replace(executor.workload.job(worker, step.case, step.prompts_key), turns=step.turns)
    worker.inspect(_TIMING, "attach", step.case, (step.round.number + step.index) % 2)
    return job


def _time(executor: Executor, worker: Worker, step: Step) -> None:
    time.sleep(executor.plan.delay)
    trial = worker.run(_attached(executor, worker, step))
    executor.results.add(_detached(worker, trial, step))


def _time_in_turns(executor: Executor, step: Step) -> None:
    """Profile the variants as they take turns within the job."""
    time.sleep(executor.plan.delay)
    jobs = []
    for name in step.variants:
        with executor.recovery(name, step.case):
            worker = executor.pool.worker(name)
            jobs.append((worker, _attached(executor, worker, step)))
    trials, errors = take_turns(jobs)
    for trial in trials:
        with executor.recovery(trial.variant, step.case):
            executor.results.add(_detached(executor.pool.worker(trial.variant), trial, step))
    for name, error in errors.items():
        with executor.recovery(name, step.case):
            raise error


def _detached(worker: Worker, trial: Trial, step: Step) -> PartTimes:
    times: PartTimes = worker.inspect(_TIMING, "detach", step.case)
    if trial.readings.get("compile_s"):  # The trial of the same job has just compiled all that it needs.
        raise MeasureError("error", "cannot profile this model: timing its parts made torch compile it again")
    return replace(
        times,
        variant=worker.variant,
        round=step.round.label,
        index=step.index,
        alone=bool(step.round.alone),
        took_turns=bool(step.turns),
        cost_s=trial.cost_s,
    )


def _trace(executor: Executor, worker: Worker, step: Step) -> None:
    job = executor.workload.job(worker, step.case, step.prompts_key)
    target = _trace_file(executor.run.experiment, worker.variant, step.case)
    with TemporaryDirectory() as folder:
        # torch says nothing when it cannot write a trace, so it writes one where it can, and that is then moved.
        scratch = target and str(Path(folder, target.name))
        times: OperatorTimes = worker.inspect(_TRACING, "trace", job, scratch)
        if target and scratch:
            try:
                _move(scratch, target.expanduser())
                times = replace(times, perfetto=str(target))
            except (OSError, InputError) as error:
                cause = error.strerror if isinstance(error, OSError) else str(error)
                executor.results.add(notice("unsaved_trace", path=str(target), cause=cause))
    executor.results.add(replace(times, variant=worker.variant))


def _move(source: str, target: Path) -> None:
    if is_results_file(target):
        raise InputError("that is a results file")
    shutil.copyfile(source, target)


def _trace_file(experiment: Experiment, variant: str, case: Case) -> Path | None:
    """The file that --perfetto names or, where a run has several rows, that name with what tells the row apart."""
    if not (given := experiment.options.get("perfetto")):
        return None
    words = []
    if len(experiment.variants) > 1:
        # The number tells apart names that differ only in what a file's name cannot hold.
        words += [str(experiment.names.index(variant) + 1), re.sub(r"[^\w.]+", "-", variant, flags=re.ASCII)]
    if len(experiment.cases) > 1:
        words.append(re.sub(r"[^\w.]+", "-", str(case).replace(",", "")))
    stem, _, rest = given.rpartition(".json")
    return Path("-".join([stem, *(word[-_LONGEST_NAME:].strip("-") for word in words)]) + f".json{rest}")

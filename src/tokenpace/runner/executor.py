"""The one loop: ask the policy for a step, take it, and save what came of it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from tokenpace.errors import InputError, MeasureError
from tokenpace.plan.options import Plan
from tokenpace.policies.step import Round, Step
from tokenpace.records import Case, Compilation, Failure, Job, Notice, Run, Trial
from tokenpace.redaction import Redactor
from tokenpace.results.writing import ResultsFile
from tokenpace.runner.display import Display
from tokenpace.runner.pool import WorkerPool
from tokenpace.worker.handle import Worker
from tokenpace.workloads import Workload

_COMPILING_TRIES = 4
_ALTERNATING = Notice(
    "alternating",
    "The variants do not fit in memory together, so each was loaded alone, in alternating rounds. "
    "Intervals are wider that way; more --rounds narrow them.",
)


class _DoNotFitTogether(Exception):
    """The variants fit in memory one at a time, but not together."""


class Executor:
    """Takes steps, and decides none. Whatever goes wrong becomes a record, which the policy then takes into account."""

    def __init__(
        self,
        plan: Plan,
        pool: WorkerPool,
        workload: Workload,
        results: ResultsFile,
        redactor: Redactor,
        display: Display,
    ) -> None:
        self.trials_saved = 0
        self._plan = plan
        self._pool = pool
        self._workload = workload
        self._results = results
        self._run = results.run
        self._redactor = redactor
        self._display = display
        self._round: Round | None = None
        self._warm: dict[str, tuple[Worker, Case]] = {}
        self._refusals: list[InputError] = []

    def follow(self, policy: Callable[[Run], Step | None]) -> None:
        """Take the policy's steps until it has no more."""
        while step := policy(self._run):
            try:
                if self._prepare(step):
                    self._take(step)
            except _DoNotFitTogether:
                self._results.add(_ALTERNATING)
        self._pool.stop_all()
        if len(self._refusals) == len(self._run.experiment.variants) and not self._run.has_trials():
            raise self._refusals[0]

    def _prepare(self, step: Step) -> bool:
        """Load and warm up all the step's workers, so that nothing comes between its trials. False if one failed."""
        names = [name for name in self._run.experiment.names if name in step.variants]
        if step.round != self._round:
            self._round = step.round
            self._pool.restart(names)
        for name in names:
            with self._recovery(name, step.case):
                self._pool.worker(name)
                if self._plan.workers == "auto" and self._pool.overfills_memory():
                    raise _DoNotFitTogether
        for name in names:
            if not self._run.failure(name, step.case):
                with self._recovery(name, step.case):
                    self._warm_up(self._pool.worker(name), step)
        return not any(self._run.failure(name, step.case) for name in names)

    def _warm_up(self, worker: Worker, step: Step) -> None:
        """Warm each worker up once for each case."""
        if self._warm.get(worker.variant) == (worker, step.case):
            return
        self._announce(step)
        # The count of trials is in the key because a server would remember an earlier worker's warm-up.
        key = f"warm-up/{len(self._run.trials(worker.variant, step.case))}"
        for job in self._workload.warm_ups(worker, step.case, key, self._plan.warmup):
            self._run_job(worker, job)
        self._warm[worker.variant] = (worker, step.case)

    def _take(self, step: Step) -> None:
        for name in step.variants:
            with self._recovery(name, step.case):
                worker = self._pool.worker(name)
                self._warm_up(worker, step)  # needed only if another variant's failure has just restarted it
                self._announce(step, trial=len(self._run.trials(name, step.case)) + 1)
                self._save(self._timed(worker, self._workload.job(worker, step.case, step.prompts_key)), step)

    def _timed(self, worker: Worker, job: Job) -> Trial:
        """Run a job as a trial. One that compiled met a new shape, and was a warm-up after all."""
        for _ in range(_COMPILING_TRIES):
            time.sleep(self._plan.delay)
            started, before = time.time(), time.perf_counter()
            trial = self._run_job(worker, job)
            if not trial.readings.get("compile_s"):
                return replace(trial, started=started, cost_s=time.perf_counter() - before)
        raise MeasureError("error", f"it compiled anew in each of {_COMPILING_TRIES} runs of the same trial")

    def _run_job(self, worker: Worker, job: Job) -> Trial:
        trial = worker.run(job)
        if seconds := trial.readings.get("compile_s"):
            self._results.add(Compilation(worker.variant, job.case, seconds))
        return trial

    def _save(self, trial: Trial, step: Step) -> None:
        index = step.index if step.is_paired else -1 - step.index  # an index that no other variant has
        self._results.add(replace(trial, round=step.round.label, index=index, alone=bool(step.round.alone)))
        self.trials_saved += 1

    def _announce(self, step: Step, trial: int | None = None) -> None:
        experiment, round, planned = self._run.experiment, step.round, self._run.budget.num_trials
        of_rounds = f"Round {round.number + 1} of {round.total}. " if round.total > 1 else ""
        number = experiment.case_numbers[step.case] + 1
        self._display.stage(f"{of_rounds}Case {number} of {len(experiment.cases)}: {step.case}")
        if trial:
            self._display.detail(f"trial {trial} of {planned}" if planned else f"trial {trial}")

    @contextmanager
    def _recovery(self, name: str, case: Case) -> Iterator[None]:
        """Turn a failure into its row's status. The variant's next case gets a new worker."""
        try:
            yield
        except InputError as error:
            if self._run.has_trials(name):
                raise  # it worked before, so saving this failure would spoil a file that can still be resumed
            self._refusals.append(error)
            self._fail(name, None, MeasureError("error", str(error)))
        except MeasureError as error:
            has_loaded = name in self._run.loaded
            # A server that finds its GPU taken just exits, so any death while loading may be for lack of room.
            may_lack_room = error.status == "out_of_memory" or (error.status == "error" and not has_loaded)
            had_company = len(self._pool) > 1 and self._plan.workers == "auto"
            if may_lack_room and had_company and self._works_alone(name, case):
                raise _DoNotFitTogether from None
            self._fail(name, case if has_loaded else None, error)

    def _works_alone(self, name: str, case: Case) -> bool:
        """Unload the other variants, and try a whole trial's work."""
        self._pool.stop_all()
        try:
            worker = self._pool.worker(name)
            self._run_job(worker, self._workload.job(worker, case, "rehearsal"))
        except (MeasureError, InputError):
            return False
        return True

    def _fail(self, name: str, case: Case | None, error: MeasureError) -> None:
        if error.status != "too_long":
            self._pool.stop(name)
        self._results.add(Failure(name, case, error.status, self._redactor.text(error.message)))

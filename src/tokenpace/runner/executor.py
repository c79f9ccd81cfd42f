"""The loop that asks the policy for an action, takes it, and saves what came of it."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tokenpace import pauses
from tokenpace.commands import COMMANDS
from tokenpace.errors import InputError, MeasureError
from tokenpace.metrics.failures import failures_text, was_only_refused
from tokenpace.metrics.values import of_trial
from tokenpace.plan.options import Plan
from tokenpace.policies.actions import Inspection, Round, TrialAction
from tokenpace.records import Case, Compilation, Failure, Job, Retry, Run, Trial, WarmUp, notice
from tokenpace.redaction import Redactor
from tokenpace.results.writing import Results
from tokenpace.runner.display import Display
from tokenpace.runner.long_trial import LongTrial
from tokenpace.runner.pool import WorkerPool
from tokenpace.runner.warm_up import WarmUps
from tokenpace.worker.handle import Worker
from tokenpace.worker.slicing import run_in_slices
from tokenpace.workloads import Workload

Inspectors = Mapping[str, Callable[["Executor", Any], None]]  # by the `task` of an `Inspection`

_COMPILING_TRIES = 4
_LOST_TRIAL = "Its trial is lost: add --resume to measure it again."


class _DoNotFitTogether(Exception):
    """The variants fit in memory one at a time, but not together."""


class Executor:
    """Takes the policy's actions. Whatever goes wrong becomes a record, which the policy then takes into account."""

    def __init__(
        self,
        plan: Plan,
        pool: WorkerPool,
        workload: Workload,
        results: Results,
        redactor: Redactor,
        display: Display,
        inspectors: Inspectors,
    ) -> None:
        self.plan = plan
        self.pool = pool
        self.workload = workload
        self.results = results
        self.run = results.run
        self.redactor = redactor
        self.display = display
        # It may refuse a run that is not yet timed.
        self.check_loaded: Callable[[Executor, TrialAction], None] = lambda *_: None
        self._inspectors = inspectors
        self._measures_a_server = COMMANDS[plan.command].measures_a_server
        self._round: Round | None = None
        self._warm_ups = WarmUps(self.run, workload, plan.warmup, self._warm_up)
        self._refusals: list[InputError] = []

    def follow(self, policy: Callable[[Run], TrialAction | Inspection | None]) -> None:
        """Take the policy's actions until it has no more."""
        while action := policy(self.run):
            self.take(action)
        if len(self._refusals) == len(self.run.experiment.variants) and not self.run.has_trials():
            raise self._refusals[0]

    def take(self, action: TrialAction | Inspection) -> None:
        """Take one action."""
        try:
            if isinstance(action, Inspection):
                if self._load(action):
                    self._inspectors[action.task](self, action)
                return
            self._prepare(action)
            if self._load(action) and self.warm(action):
                (self._run_interleaved if action.turns else self._run_in_order)(action)
        except _DoNotFitTogether:
            self.results.add(notice("alternating"))
        except pauses.SpannedPause:
            pass  # The policy asks again for what the action still lacks.

    def _prepare(self, action: TrialAction) -> None:
        """Give an action's variants the number of clients that it asks for, and drop any trials that it replaces."""
        for name in action.variants:
            if action.clients and self.pool.clients.resize(name, action.clients):
                self.pool.stop(name)
            if action.afresh:
                self.results.add(Retry(name, action.case))

    def _load(self, action: TrialAction | Inspection) -> bool:
        """Load all the action's workers, so that no loading comes between its trials. False if one failed."""
        names = self._starting_order(action)
        if action.round != self._round:
            self._round = action.round
            self.pool.restart(names)
        for name in names:
            with self.recovery(name, action.case):
                self.pool.worker(name)
                if self.plan.workers == "auto" and self.pool.overfills_memory():
                    raise _DoNotFitTogether
        has_loaded = not any(self.run.failure(name, action.case) for name in names)
        if (
            has_loaded
            and isinstance(action, TrialAction)
            and not (self.results.has_new_trials or self.run.has_trials())
        ):
            self.check_loaded(self, action)
        return has_loaded

    def warm(self, action: TrialAction) -> bool:
        """Warm all the action's workers up. False if one failed."""
        self._announce(action)
        for name in self._starting_order(action):
            with self.recovery(name, action.case):
                self._warm_ups.ensure(self.pool.worker(name), action)
        return not any(self.run.failure(name, action.case) for name in action.variants)

    def _starting_order(self, action: TrialAction | Inspection) -> list[str]:
        """Order an action's variants, in reverse every other round, so that any gain from going first is shared."""
        names = [name for name in self.run.experiment.names if name in action.variants]
        return names[::-1] if action.round.number % 2 else names

    def _run_in_order(self, action: TrialAction) -> None:
        for name in action.variants:
            with self.recovery(name, action.case):
                self._run_whole(self.pool.worker(name), action)

    def _run_whole(self, worker: Worker, action: TrialAction) -> None:
        self._warm_ups.ensure(worker, action)  # It is cold only if another variant's failure has just restarted it.
        number, planned = len(self.run.trials(worker.variant, action.case)) + 1, self.run.budget.num_trials
        self.display.detail(f"trial {number} of {planned}" if planned else f"trial {number}")
        job = self.workload.job(worker, action.case, action.prompts_key)

        def attempt() -> list[Trial]:
            time.sleep(self.plan.delay)
            return [worker.run(job)]

        if self._measures_a_server:
            time.sleep(self.plan.delay)
            LongTrial(worker, job, lambda part: self._save([part], action), action.must_meet).run()
            if was_only_refused((trials := self.run.trials(worker.variant, action.case))[-1]):
                message = f"stopped, as the server kept refusing: {failures_text(trials)}"
                self.results.add(Failure(worker.variant, action.case, "error", message))
        else:
            self._save(self.without_compiling(attempt), action)

    def _run_interleaved(self, action: TrialAction) -> None:
        """Run an action's trials with the variants taking turns. They are saved only if none failed."""
        self.display.detail("taking turns")
        workers = [self.pool.worker(name) for name in action.variants]
        jobs = [replace(self.workload.job(one, action.case, action.prompts_key), turns=action.turns) for one in workers]
        if action.prefill_only:
            jobs = [job.cut_to(1) for job in jobs]

        def attempt() -> list[Trial]:
            time.sleep(self.plan.delay)
            trials, errors = run_in_slices(list(zip(workers, jobs, strict=True)))
            self.recover_from(errors, action.case)
            return [] if errors else trials

        self._save(self.without_compiling(attempt), action)

    def without_compiling(self, attempt: Callable[[], list[Trial]], tries: int = _COMPILING_TRIES) -> list[Trial]:
        """Repeat an attempt until none of its trials compiles. One that did met a new shape, and was a warm-up.

        A variant that never stops compiling fails its case, and there are then no trials.
        """
        for _ in range(tries):
            trials = list(map(self._noting_compilation, attempt()))
            if not (compiled := [trial for trial in trials if trial.compile_s]):
                return trials
        error = MeasureError("error", f"it compiled anew in each of {tries} runs of the same trial")
        for trial in compiled:
            self._fail(trial.variant, trial.case, error)
        return []

    def run_untimed(self, worker: Worker, job: Job) -> Trial:
        """Run a job of which nothing is saved but any time spent compiling."""
        return self._noting_compilation(worker.run(job))

    def _warm_up(self, worker: Worker, job: Job) -> Trial:
        trial = self.run_untimed(worker, job)
        if self._measures_a_server and (milliseconds := of_trial("latency_ms", trial)):
            self.results.add(WarmUp(worker.variant, job.case, milliseconds / 1000))
        return trial

    def _noting_compilation(self, trial: Trial) -> Trial:
        if trial.compile_s:
            self.results.add(Compilation(trial.variant, trial.case, trial.compile_s))
        return trial

    def _save(self, trials: list[Trial], action: TrialAction) -> None:
        index = action.index if action.is_paired else -1 - action.index  # No other variant has a negative one.
        for trial in trials:
            placed = replace(trial, round=action.round.label, index=index, alone=bool(action.round.alone))
            self.results.add(replace(placed, prefill_only=action.prefill_only or None))

    def _announce(self, action: TrialAction) -> None:
        if action.title:
            self.display.stage(action.title)
            return
        experiment, round = self.run.experiment, action.round
        of_rounds = f"Round {round.number + 1} of up to {round.total}. " if round.total > 1 else ""
        number = experiment.case_numbers[action.case] + 1
        which = f"Case {number} of {len(experiment.cases)}:" if len(experiment.cases) > 1 else "Measuring"
        self.display.stage(f"{of_rounds}{which} {action.case}")

    @contextmanager
    def recovery(self, name: str, case: Case) -> Iterator[None]:
        """Turn a failure into its row's status. The variant's next case gets a new worker."""
        try:
            yield
        except InputError as error:
            if self.run.has_trials(name):
                raise  # It worked before, so saving this failure would spoil a file that can still be resumed.
            self._refusals.append(error)
            self._fail(name, None, MeasureError("error", str(error)))
        except MeasureError as error:
            # A tune's candidates have each loaded alone before they first meet.
            has_loaded = not self.pool.is_loading(name) if self.run.race.trials else name in self.run.loaded
            # A server that finds its GPU taken just exits, so any death while loading may be for lack of room.
            may_lack_room = error.status == "out_of_memory" or (error.status == "error" and not has_loaded)
            had_company = len(self.pool) > 1 and self.plan.workers == "auto"
            if may_lack_room and had_company and self._works_alone(name, case):
                raise _DoNotFitTogether from None
            # It may have loaded only just now, alone, and then only this case is lost.
            self._fail(name, case if name in self.run.loaded else None, error)

    def recover_from(self, errors: Mapping[str, InputError | MeasureError], case: Case) -> None:
        """Treat the errors of variants that took turns as `recovery` does."""
        for name, error in errors.items():
            with self.recovery(name, case):
                raise error

    def _works_alone(self, name: str, case: Case) -> bool:
        """Unload the other variants, and try a whole trial's work."""
        self.pool.stop_all()
        try:
            worker = self.pool.worker(name)
            self.run_untimed(worker, self.workload.job(worker, case, "rehearsal"))
        except (MeasureError, InputError):
            return False
        return True

    def _fail(self, name: str, case: Case | None, error: MeasureError) -> None:
        if error.status != "too_long":
            self.pool.stop(name)
        failure = Failure(name, case, error.status, self.redactor.text(error.message))
        if error.is_lost and case and self._measures_a_server:
            failure = replace(failure, message=f"{failure.message.rstrip('.')}. {_LOST_TRIAL}", lost_client=True)
        self.results.add(failure)

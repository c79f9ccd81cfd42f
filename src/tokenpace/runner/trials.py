"""Runs one variant's warm-up or trial, and saves what it gave."""

import time
from dataclasses import replace

from tokenpace import environment
from tokenpace.errors import MeasureError
from tokenpace.plan.options import Plan
from tokenpace.records import Case, Compilation, Job, Notice, Trial, Usage
from tokenpace.redaction import Redactor
from tokenpace.results.writing import ResultsFile
from tokenpace.runner.crew import Crew
from tokenpace.runner.workloads import Workload
from tokenpace.worker.handle import Worker
from tokenpace.worker.host import Measured

_COMPILING_TRIES = 4


class Trials:
    def __init__(self, plan: Plan, crew: Crew, workload: Workload, results: ResultsFile, redactor: Redactor) -> None:
        self._plan = plan
        self._crew = crew
        self._workload = workload
        self._results = results
        self._redactor = redactor
        self.saved = 0
        self._warm: dict[str, tuple[Worker, Case]] = {}

    def warm_up(self, name: str, case: Case) -> None:
        """Once for each case in each worker."""
        worker = self._crew.worker(name)
        if self._warm.get(name) == (worker, case):
            return
        # Part of the key, as a server would remember an earlier worker's warm-up.
        done = len(self._results.run.trials(name, case))
        for job in self._workload.warm_ups(name, worker, case, f"warm-up/{done}", self._plan.warmup):
            self._run(name, job)
        self._warm[name] = (worker, case)

    def rehearse(self, name: str, case: Case) -> None:
        """A whole trial's work, to see whether it can be done."""
        self._run(name, self._workload.job(name, self._crew.worker(name), case, "rehearsal"))

    def measure(self, name: str, case: Case, round: int, index: int, alone: bool) -> None:
        self.warm_up(name, case)
        job = self._workload.job(name, self._crew.worker(name), case, f"{round}/{index}")
        for _ in range(_COMPILING_TRIES):
            time.sleep(self._plan.delay)
            started, wall, (busy, stolen) = time.time(), time.perf_counter(), environment.cpu_seconds()
            measured = self._run(name, job)
            if not measured.outcome.compile_s:  # else it met a new shape, and was a warm-up after all
                break
        else:
            raise MeasureError("error", f"it compiled anew in each of {_COMPILING_TRIES} runs of the same trial")
        busy_now, stolen_now = environment.cpu_seconds()
        usage = Usage(time.perf_counter() - wall, measured.cpu_s, busy_now - busy, stolen_now - stolen)
        traces, peak = list(measured.outcome.traces), measured.peak_memory_bytes
        lag, rank_peaks = measured.outcome.lag, measured.rank_peaks
        self._results.add(Trial(name, case, traces, round, index, alone, started, peak, usage, lag, rank_peaks))
        self.saved += 1

    def _run(self, name: str, job: Job) -> Measured:
        measured = self._crew.worker(name).run(job)
        if measured.outcome.compile_s:
            self._results.add(Compilation(name, job.case, measured.outcome.compile_s))
        for notice in measured.notices:
            self._notify(notice, name)
        return measured

    def _notify(self, notice: Notice, name: str) -> None:
        self._results.add(replace(notice, message=self._redactor.text(notice.message), variant=name))

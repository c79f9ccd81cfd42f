"""The tasks that a run on a cluster is split into. Each is done on one device, and its records end in one file."""

from collections import Counter
from dataclasses import dataclass, replace

from tokenpace import policies
from tokenpace.cluster.devices import Device
from tokenpace.records import Case, End, Experiment, Failure, Loaded, Placed, Record, Retry, Run
from tokenpace.results.writing import Results
from tokenpace.runner.site import Work
from tokenpace.worker.interrupts import uninterrupted
from tokenpace.worker.protocol import Failed

_LOST_CASE = "Its case is lost: add --resume to measure it again."
_ANY_VARIANT = "Any variant may be the cause: measure this case with each alone."


class Task:
    """All that the run still lacks. Its records are saved as they come."""

    def __init__(self, work: Work, results: Results) -> None:
        self.work = work
        self.results = results

    def begin(self, device: Device) -> Run:
        """Return the run that the device is to go on with."""
        return self.results.run

    def objection(self, record: Record) -> str | None:
        """Why the task must go to another device, if this record shows a reason."""
        return None

    def take(self, record: Record) -> None:
        if not isinstance(record, End):
            self.results.add(record)

    def lose(self, death: Failed) -> bool:
        """Note that its process died, and return whether the run can still come to its end."""
        return False


class Scoring(Task):
    """Quality, which is scored once for all cases."""

    def __init__(self, work: Work, results: Results) -> None:
        plan = work.plan.model_copy(update={"no_limits": True})
        super().__init__(replace(work, plan=plan, policy=policies.next_score), results)

    def objection(self, record: Record) -> str | None:
        """Object to any failure, which would stand against a row that was measured well elsewhere."""
        return f"{record.variant} failed: {record.message}" if isinstance(record, Failure) else None


class Tune(Task):
    """A whole tune. All its candidates are compared with each other, so they stay on one device."""

    def begin(self, device: Device) -> Run:
        run = self.results.run
        (case,) = run.experiment.cases
        before, now = run.placed.get(case), _placed(case, device, run)
        if run.race.final and not (before and (before.node, before.gpu_ids) == (now.node, now.gpu_ids)):
            for name in run.race.final.variants:  # The figures that are reported must all be from one device.
                self.results.add(Retry(name, case))
        self.results.add(now)
        return run


class OneCase(Task):
    """Every variant in one case. Its records are saved together at its end, so no row holds two devices' trials."""

    def __init__(self, work: Work, results: Results, case: Case) -> None:
        super().__init__(replace(work, policy=policies.next_trials), results)
        self._case = case

    def begin(self, device: Device) -> Run:
        self._device = device
        self._records: list[Record] = []
        run = self.results.run
        whole = run.experiment
        part = _PartOfExperiment(whole.command, whole.options, whole.variants, [self._case], whole)
        return Run(replace(run.header, experiment=part, budget=run.budget))

    def objection(self, record: Record) -> str | None:
        """Object to a device on which nothing loaded. It fails quickly, and so would take most of the cases."""
        if isinstance(record, End) and not any(isinstance(one, Loaded) for one in self._records):
            return next((one.message for one in self._records if isinstance(one, Failure)), None)
        return None

    def take(self, record: Record) -> None:
        if isinstance(record, End):
            self._save(replace(_placed(self._case, self._device, self.results.run), limits=record.limits))
        elif isinstance(record, Failure):  # A variant that did not load here may do so on another device.
            self._records.append(replace(record, case=self._case))
        else:
            self._records.append(record)

    def lose(self, death: Failed) -> bool:
        if self._case in self.results.run.placed:  # What an earlier budget gave still stands.
            return False
        names = self.results.run.experiment.names
        if death.status != "out_of_memory":
            failure = Failure("", self._case, "error", f"{death.message}. {_LOST_CASE}", lost_client=True)
        elif len(names) > 1:
            failure = Failure("", self._case, "error", f"{death.message}. {_ANY_VARIANT}")
        else:
            failure = Failure("", self._case, "out_of_memory", death.message)
        self._records = [replace(failure, variant=name) for name in names]
        self._save(_placed(self._case, self._device, self.results.run))
        return True

    def _save(self, placed: Placed) -> None:
        run, case = self.results.run, self._case
        begun = [name for name in run.experiment.names if run.all_trials([name], case) or run.failure(name, case)]
        with uninterrupted():
            for record in [*(Retry(name, case) for name in begun), *self._records, placed]:
                self.results.add(record)


@dataclass(frozen=True)
class _PartOfExperiment(Experiment):
    """Some cases of an experiment. The error rate is still shared among all, so a case stops where it would have."""

    whole: Experiment

    @property
    def generation_lengths(self) -> Counter[int | None]:
        return self.whole.generation_lengths


def _placed(case: Case, device: Device, run: Run) -> Placed:
    return Placed(case, device.node, device.gpu_ids, device.gpu, run.budget)


def stages(work: Work, results: Results) -> list[list[Task]]:
    """The tasks that a run still needs. Those of one stage may be done at once, and only after the stage before."""
    run = results.run
    if run.experiment.command == "tune":
        return [[Tune(work, results)]]
    done = {case for case, placed in run.placed.items() if placed.budget == run.budget}
    # A case that was lost may itself be what killed its node, so the others go first.
    in_order = sorted(run.experiment.cases, key=lambda case: case in run.retried_cases)
    cases: list[Task] = [OneCase(work, results, case) for case in in_order if case not in done]
    return [cases, [Scoring(work, results)] if run.experiment.options.get("quality") else []]

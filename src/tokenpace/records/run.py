"""The records of a results file, and the run that they add up to."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from tokenpace.records.experiment import Budget, Experiment
from tokenpace.records.model import DeviceLimits, Loaded, WorkerStart
from tokenpace.records.notice import Notice
from tokenpace.records.trial import Trial
from tokenpace.records.work import Case

FORMAT = 2
Status = Literal["ok", "out_of_memory", "too_long", "timeout", "error"]


@dataclass(frozen=True)
class Header:
    """The first record of a results file."""

    experiment: Experiment
    budget: Budget
    environment: dict[str, Any]
    format: int = FORMAT


@dataclass(frozen=True)
class Compilation:
    """Time that a warm-up spent compiling."""

    variant: str
    case: Case
    seconds: float


@dataclass(frozen=True)
class Failure:
    """Why a case was not measured, or with no case, why its variant did not load."""

    variant: str
    case: Case | None
    status: Status
    message: str


@dataclass(frozen=True)
class Retry:
    """A row that failed is measured afresh: its failure and its trials so far no longer count."""

    variant: str
    case: Case


@dataclass(frozen=True)
class End:
    """The policy had nothing more to measure."""

    limits: dict[str, DeviceLimits] | None = None  # by variant


Record = Loaded | Trial | Compilation | Failure | Retry | Budget | Notice | End


class Run:
    """The records of one run, indexed. Policies and figures are pure functions of it."""

    def __init__(self, header: Header, records: Iterable[Record] = ()) -> None:
        self.experiment = header.experiment
        self.budget = header.budget
        self.environment = header.environment
        self.loaded: dict[str, Loaded] = {}
        self.starts: dict[str, list[WorkerStart]] = {}
        self.compilations: list[Compilation] = []
        self.notices: list[Notice] = []
        self.limits: dict[str, DeviceLimits] = {}
        self.finished = False
        # How far the run has come since its budget last changed, which spares a policy a search from the start.
        self.latest_trial: Trial | None = None
        self.latest_case: Case | None = None
        self._trials: dict[tuple[str, Case], list[Trial]] = {}
        self._stepped_trials: dict[tuple[str, Case], list[Trial]] = {}
        self._failures: dict[tuple[str, Case | None], Failure] = {}
        self._requests_sent = Counter[str]()
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        self.finished = isinstance(record, End)
        match record:
            case Loaded():
                self.loaded.setdefault(record.variant, record)
                self.starts.setdefault(record.variant, []).append(record.start)
                self._failures.pop((record.variant, None), None)
            case Trial():
                trials = self._stepped_trials if record.turns else self._trials
                trials.setdefault((record.variant, record.case), []).append(record)
                self._requests_sent[record.variant] += len(record.traces)
                self.latest_trial, self.latest_case = record, record.case
            case Compilation():
                self.compilations.append(record)
            case Failure():
                self._failures[record.variant, record.case] = record
                self.latest_case = record.case or self.latest_case
            case Retry():
                self._failures.pop((record.variant, None), None)
                self._failures.pop((record.variant, record.case), None)
                self._trials.pop((record.variant, record.case), None)
                self._stepped_trials.pop((record.variant, record.case), None)
                self.latest_trial = self.latest_case = None
            case Budget():
                self.budget = record
                self.latest_trial = self.latest_case = None
            case Notice():
                self.notices.append(record)
            case End():
                self.limits = self.limits | (record.limits or {})

    def trials(self, variant: str, case: Case) -> list[Trial]:
        """A row's whole trials, which were never paused, in the order that they ran."""
        return self._trials.get((variant, case), [])

    def stepped_trials(self, variant: str, case: Case) -> list[Trial]:
        return self._stepped_trials.get((variant, case), [])

    def all_trials(self, variants: Iterable[str], case: Case) -> list[Trial]:
        """These variants' trials of a case, whole and stepped."""
        return [trial for name in variants for trial in (*self.trials(name, case), *self.stepped_trials(name, case))]

    def requests_sent(self, variant: str) -> int:
        return self._requests_sent[variant]

    def failure(self, variant: str, case: Case | None) -> Failure | None:
        return self._failures.get((variant, case)) or self._failures.get((variant, None))

    def working(self, case: Case) -> list[str]:
        """The variants that have not failed in this case."""
        return [name for name in self.experiment.names if not self.failure(name, case)]

    def has_trials(self, variant: str | None = None) -> bool:
        """Whether this variant, or any, has been measured at all."""
        return any(variant in (None, name) for name, _ in self._trials)

    def has_notice(self, code: str) -> bool:
        return any(notice.code == code for notice in self.notices)

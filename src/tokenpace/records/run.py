"""The records of a results file, and the run that they add up to."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from tokenpace.records.model import DeviceLimits, Loaded
from tokenpace.records.trace import Trace
from tokenpace.records.work import Case, Variant

Status = Literal["ok", "out_of_memory", "too_long", "timeout", "error"]
Command = Literal["run", "tokenize", "load"]


@dataclass(frozen=True)
class Notice:
    """Something that a reader of the figures must know."""

    code: str
    message: str
    variant: str | None = None


@dataclass(frozen=True)
class Usage:
    """Where the time went while a trial was set up and run, in seconds. It explains noise."""

    wall: float = 0.0
    worker_cpu: float = 0.0
    machine_cpu: float = 0.0
    stolen_cpu: float = 0.0


@dataclass(frozen=True)
class ClientLag:
    """How late a load test's event loop ran, in seconds, and the share of a core that it used."""

    mean: float
    p99: float
    busy: float


@dataclass(frozen=True)
class Trial:
    """One timed job. Trials with the same case, round and index had the same prompts."""

    variant: str
    case: Case
    traces: list[Trace]
    round: int = 0  # workers are restarted between rounds
    index: int = 0
    alone: bool = False  # the other variants were unloaded, so theirs is not a neighbour in time
    started: float = 0.0  # Unix time
    peak_memory_bytes: int | None = None
    usage: Usage = Usage()
    lag: ClientLag | None = None
    rank_peaks: list[int | None] | None = None  # of which `peak_memory_bytes` is the sum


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
class Header:
    command: Command
    plan: dict[str, Any]
    variants: list[Variant]
    cases: list[Case]
    environment: dict[str, Any]
    format: int = 1


@dataclass(frozen=True)
class End:
    """The plan was carried out to its end, and then the devices' limits were measured."""

    limits: dict[str, DeviceLimits] | None = None  # by variant


Record = Loaded | Trial | Compilation | Failure | Notice | End


class Run:
    """The records of one run, indexed."""

    def __init__(self, header: Header, records: Iterable[Record] = ()) -> None:
        self.header = header
        self.cases = frozenset(header.cases)
        self.loaded: dict[str, Loaded] = {}
        self.compilations: list[Compilation] = []
        self.notices: list[Notice] = []
        self.limits: dict[str, DeviceLimits] = {}
        self.finished = False
        self._trials: dict[tuple[str, Case], list[Trial]] = {}
        self._failures: dict[tuple[str, Case | None], Failure] = {}
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        self.finished = isinstance(record, End)
        match record:
            case Loaded():
                self.loaded.setdefault(record.variant, record)
                self._failures.pop((record.variant, None), None)
            case Trial():
                self._trials.setdefault((record.variant, record.case), []).append(record)
            case Compilation():
                self.compilations.append(record)
            case Failure():
                self._failures[record.variant, record.case] = record
            case Notice():
                self.notices.append(record)
            case End():
                self.limits = record.limits or {}

    def trials(self, variant: str, case: Case) -> list[Trial]:
        return self._trials.get((variant, case), [])

    def requests_sent(self, variant: str) -> int:
        return sum(len(trial.traces) for case in self.header.cases for trial in self.trials(variant, case))

    def failure(self, variant: str, case: Case | None) -> Failure | None:
        return self._failures.get((variant, case)) or self._failures.get((variant, None))

    @property
    def is_empty(self) -> bool:
        return not self._trials

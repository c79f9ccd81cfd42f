"""The JSON of `tokenpace history`, as types. It is public: fields may be added, and never changed."""

from typing import Any, Literal, TypedDict

from tokenpace.records import CommandName, Status
from tokenpace.stats.intervals import Figure


class RunInfo(TypedDict):
    run: int  # its place in date order, from 1, by which the rest refers to it
    label: str  # its --label, or else its commit, or else its file's name
    date: str
    commit: str | None
    file: str
    finished: bool


class SeriesName(TypedDict):
    """Identifies one metric of one row."""

    variant: str
    case: dict[str, Any]
    metric: str


class TrendInfo(SeriesName):
    runs: list[int]
    values: list[float]
    levels: list[float] | None  # These three are null where there are too few runs.
    drift: float | None
    detectable: float | None  # This is null too where the series has a change.
    incomparable_runs: list[int]  # left out, since the metric meant something else in them


class EnvironmentChange(TypedDict):
    run: int
    name: str
    before: Any
    after: Any
    variants: list[str]


class Change(SeriesName):
    run: int  # the first at the new level, or the last of a gradual change
    label: str
    date: str
    kind: Literal["step", "gradual"]
    speedup: Figure  # above 1 is better: faster, or less memory
    before: float
    after: float
    earliest_run: int
    latest_run: int
    environment: list[EnvironmentChange]


class Outlier(SeriesName):
    """A run that is far from its series' level, but not for long enough to be a change."""

    run: int
    label: str
    date: str
    value: float
    level: float


class FailedRow(TypedDict):
    run: int
    variant: str
    case: dict[str, Any]
    status: Status


class LeftOut(TypedDict):
    """A file that is not part of the history, and why."""

    file: str
    reason: Literal["unusable", "other_experiment", "copy"]
    message: str


class History(TypedDict):
    format: int
    command: CommandName
    models: list[str]
    environment: dict[str, Any]  # of the latest run
    margin: float
    runs: list[RunInfo]
    changes: list[Change]
    odd_runs: list[Outlier]
    trends: list[TrendInfo]
    environment_changes: list[EnvironmentChange]
    failed_rows: list[FailedRow]
    left_out: list[LeftOut]

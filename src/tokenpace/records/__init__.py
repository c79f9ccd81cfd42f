"""What is asked of an engine and what it recorded. Every figure is a function of these records.

Standard library only: workers import this. Fields are saved in results files by name, so a new
field needs a default and an old one keeps its meaning.
"""

from tokenpace.records.experiment import Budget, CommandName, Experiment
from tokenpace.records.model import (
    SHARDED,
    CacheLayer,
    DeviceLimits,
    EnergySource,
    Loaded,
    ModelOutline,
    ModelShape,
    Pausing,
    SequenceMemory,
    WorkerStart,
)
from tokenpace.records.notice import Notice, first_few, notice
from tokenpace.records.placed import Placed
from tokenpace.records.run import FORMAT, Compilation, End, Failure, Header, Record, Retry, Run, Status, WarmUp
from tokenpace.records.trace import MARK_WIDTH, Trace, fingerprint
from tokenpace.records.trial import Readings, Series, TimeSlice, Trial, merge_trials
from tokenpace.records.work import (
    Case,
    Conversation,
    Job,
    Prompt,
    Request,
    Settings,
    Shard,
    SlicePlan,
    Variant,
    fits_context,
)

__all__ = [
    "FORMAT",
    "MARK_WIDTH",
    "SHARDED",
    "Budget",
    "CacheLayer",
    "Case",
    "CommandName",
    "Compilation",
    "Conversation",
    "DeviceLimits",
    "End",
    "EnergySource",
    "Experiment",
    "Failure",
    "Header",
    "Job",
    "Loaded",
    "ModelOutline",
    "ModelShape",
    "Notice",
    "Pausing",
    "Placed",
    "Prompt",
    "Readings",
    "Record",
    "Request",
    "Retry",
    "Run",
    "SequenceMemory",
    "Series",
    "Settings",
    "Shard",
    "SlicePlan",
    "Status",
    "TimeSlice",
    "Trace",
    "Trial",
    "Variant",
    "WarmUp",
    "WorkerStart",
    "fingerprint",
    "first_few",
    "fits_context",
    "merge_trials",
    "notice",
]

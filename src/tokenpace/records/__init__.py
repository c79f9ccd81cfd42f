"""What is asked of an engine and what it recorded. Every figure is a function of these records.

Standard library only: workers import this. Fields are saved in results files by name, so a new
field needs a default and an old one keeps its meaning.
"""

from tokenpace.records.model import SHARDED, DeviceLimits, Loaded, ModelOutline, ModelShape
from tokenpace.records.run import (
    ClientLag,
    Command,
    Compilation,
    End,
    Failure,
    Header,
    Notice,
    Record,
    Run,
    Status,
    Trial,
    Usage,
)
from tokenpace.records.trace import MARK_WIDTH, Trace, fingerprint
from tokenpace.records.work import Case, Conversation, Job, Prompt, Request, Settings, Variant, fits_context

__all__ = [
    "MARK_WIDTH",
    "SHARDED",
    "Case",
    "ClientLag",
    "Command",
    "Compilation",
    "Conversation",
    "DeviceLimits",
    "End",
    "Failure",
    "Header",
    "Job",
    "Loaded",
    "ModelOutline",
    "ModelShape",
    "Notice",
    "Prompt",
    "Record",
    "Request",
    "Run",
    "Settings",
    "Status",
    "Trace",
    "Trial",
    "Usage",
    "Variant",
    "fingerprint",
    "fits_context",
]

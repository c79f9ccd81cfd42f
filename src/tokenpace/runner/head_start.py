"""Starts a load test's client while its trace is still being read, since each takes seconds."""

from contextlib import suppress
from pathlib import Path

from tokenpace import engines
from tokenpace.plan.options import LoadPlan, Plan
from tokenpace.records import Variant
from tokenpace.worker.placement import Placement
from tokenpace.worker.process import Log
from tokenpace.worker.protocol import Load

_LEAST_BYTES = 4_000_000  # A smaller trace is read in a moment, and so is checked before the server is probed.


def start_client_early(plan: Plan, variant: Variant, placement: Placement, log: Log) -> None:
    """Start a variant's worker if the trace is long. A server is never launched for a trace that may be refused."""
    if isinstance(plan, LoadPlan) and plan.trace and _is_long(plan.trace) and "launch" not in variant.settings:
        settings = variant.settings | plan.hidden_settings()
        engine = engines.for_command(plan.command, settings).__name__
        placement.start_early(Load(variant.name, engine=engine, settings=settings), log)


def _is_long(trace: str | Path) -> bool:
    with suppress(OSError):  # Reading it will say what is wrong.
        return Path(trace).expanduser().stat().st_size >= _LEAST_BYTES
    return False

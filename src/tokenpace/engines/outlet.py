"""A line to the parent while a long job runs, for an engine whose requests end one by one. Standard library only."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from tokenpace.engines.stopwatch import Stopwatch
from tokenpace.records import Job, Series, Trace

# "drain": start no more requests, and let those under way finish. "abort": drop those too.
Ending = Literal["drain", "abort"]


@dataclass
class Outlet:
    save: Callable[[list[Trace]], None]  # takes the next requests in order, so that a crash cannot lose them
    ending: Callable[[], Ending | None]  # whether the parent has asked for the job to end early
    server_metrics: Series | None = None  # The engine sets it, with `perf_counter`'s times.


@runtime_checkable
class LiveEngine(Protocol):
    def run_live(self, job: Job, stopwatch: Stopwatch, outlet: Outlet) -> Iterable[Trace]:
        """Do as `Engine.run` does, but return only the traces that were not saved through the outlet."""

"""A trial's requests as columns of numbers, so that the figures of a million need no object for each."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenpace.records import Trace
from tokenpace.records.trace_log import COLUMNS, TICKS, TraceLog, column

_BATCH = 1024


class Requests(Sequence[Trace]):
    """Some of a trial's traces. Each of `trace_log.COLUMNS` is an attribute: an array with an entry for each.

    A column is kept only if the traces are in memory too, and must not be changed in place. Going through a long
    trial's traces one by one is far slower.
    """

    def __init__(self, traces: Sequence[Trace], places: NDArray[np.intp] | None = None) -> None:
        self._traces = traces
        self._places = places  # None stands for all of them, in order.

    @classmethod
    def of(cls, traces: Sequence[Trace]) -> "Requests":
        return traces if type(traces) is Requests else cls(traces)

    def __getattr__(self, name: str) -> NDArray[Any]:
        if name not in COLUMNS:
            raise AttributeError(name)
        values = np.frombuffer(column(self._traces, name))
        if self._places is not None:
            values = values[self._places]
        found: NDArray[Any] = values != 0 if name.startswith("is_") else values
        if type(self._traces) is list:
            setattr(self, name, found)
        return found

    def __len__(self) -> int:
        return len(self._traces if self._places is None else self._places)

    def __iter__(self) -> Iterator[Trace]:
        return iter(self._traces) if self._places is None else map(self._traces.__getitem__, map(int, self._places))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._at(np.arange(*index.indices(len(self))))
        return self._traces[index if self._places is None else int(self._places[index])]

    def _at(self, places: NDArray[np.intp]) -> "Requests":
        if isinstance(self._traces, list) and self._places is None:
            return Requests([self._traces[place] for place in places.tolist()])
        return Requests(self._traces, places if self._places is None else self._places[places])

    def where(self, is_wanted: NDArray[np.bool_]) -> "Requests":
        return self if np.count_nonzero(is_wanted) == len(is_wanted) else self._at(np.flatnonzero(is_wanted))

    def by_start(self) -> "Requests":
        """Return these requests sorted by start time."""
        return self._at(np.argsort(self.start, kind="stable"))

    def batches(self) -> Iterator["Requests"]:
        """Yield these requests in groups whose token timestamps fit in memory, in no set order."""
        if type(self._traces) is not TraceLog:
            yield from (self[at : at + _BATCH] for at in range(0, len(self), _BATCH)) if len(self) > _BATCH else [self]
            return
        places = np.arange(len(self)) if self._places is None else np.sort(self._places)
        for start, block in self._traces.blocks():
            first, last = np.searchsorted(places, [start, start + len(block)])
            if last > first:
                yield Requests(block)._at(places[first:last] - start)

    def gaps(self) -> NDArray[np.float64]:
        """Return the seconds between consecutive token arrivals of each request. Call it on one of `batches()`."""
        counts = np.frombuffer(column(self._traces, "tick_count")).astype(np.intp)
        is_chosen = np.zeros(len(counts), bool)
        is_chosen[slice(None) if self._places is None else self._places] = True
        has_next = np.repeat(is_chosen, counts)
        has_next[np.cumsum(counts)[counts > 0] - 1] = False
        ticks = np.frombuffer(column(self._traces, TICKS))
        return np.diff(ticks).compress(has_next[:-1])


def median_count(counts: NDArray[np.float64]) -> float:
    """Return the median of whole numbers, as an `int` if their count is odd."""
    middle = float(np.median(counts))
    return int(middle) if len(counts) % 2 else middle

"""A long trial's traces, kept in a temporary file and read a column at a time."""

import pickle
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields
from math import nan
from operator import attrgetter
from typing import Any

from tokenpace.records.spool import Spool
from tokenpace.records.trace import Trace

# What figures need of each request, as numbers. Those whose names begin with "is_" are true or false.
COLUMNS: dict[str, Callable[[Trace], float]] = {
    "start": attrgetter("start"),
    "first_tick": lambda trace: trace.ticks[0] if trace.ticks else nan,
    "last_tick": lambda trace: trace.ticks[-1] if trace.ticks else nan,
    "tick_count": lambda trace: len(trace.ticks),
    "prompt_tokens": attrgetter("prompt_tokens"),
    "generated_tokens": attrgetter("generated_tokens"),
    "decoded_tokens": attrgetter("decoded_tokens"),
    "prompt_bytes": lambda trace: trace.prompt_bytes or 0,
    "asked_tokens": lambda trace: trace.asked_tokens or 0,
    "least_prompt_tokens": lambda trace: trace.least_prompt_tokens or 0,
    "cached_tokens": lambda trace: nan if trace.cached_tokens is None else trace.cached_tokens,
    "shared_tokens": lambda trace: nan if trace.shared_tokens is None else trace.shared_tokens,
    "conversation": lambda trace: -1 if trace.conversation is None else trace.conversation,
    "turn": lambda trace: trace.turn or 0,
    "client": lambda trace: trace.client or 0,
    "is_completed": lambda trace: trace.end != "failed" and bool(trace.ticks),
    "is_unfinished": lambda trace: trace.end == "unfinished",
    "is_error": lambda trace: bool(trace.error),
    "is_held_back": lambda trace: bool(trace.delivery),
    "is_hidden": lambda trace: trace.delivery == "hidden",
    "is_estimated": lambda trace: bool(trace.estimated),
}
TICKS = "ticks"  # the column of all the ticks, one request's after another's

_BLOCK_TRACES = 2048
_BLOCK_TICKS = 1 << 18
_all_but_ticks = attrgetter(*(field.name for field in fields(Trace) if field.name != TICKS))


def column(traces: Sequence[Trace], name: str) -> "array[float]":
    """One of `COLUMNS`, or `TICKS`, for these traces."""
    if type(traces) is _Block:
        return traces.column(name)
    values = array("d")
    if type(traces) is TraceLog:
        for _, block in traces.blocks():
            values += column(block, name)
    elif name == TICKS:
        for trace in traces:
            values.extend(trace.ticks)
    else:
        values.extend(map(COLUMNS[name], traces))
    return values


class _Block(Sequence[Trace]):
    """Some traces in a spool."""

    def __init__(self, spool: Spool, traces: list[Trace]) -> None:
        self._spool, self._length = spool, len(traces)
        self._columns = {name: spool.append(column(traces, name)) for name in (*COLUMNS, TICKS)}
        self._other_fields = spool.append(pickle.dumps(list(map(_all_but_ticks, traces))))

    def column(self, name: str) -> "array[float]":
        return array("d", self._spool.read(*self._columns[name]))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Trace]:
        ticks, taken = self.column(TICKS), 0
        rows = pickle.loads(self._spool.read(*self._other_fields))
        for (sent, *rest), count in zip(rows, map(int, self.column("tick_count")), strict=True):
            yield Trace(sent, ticks[taken : taken + count], *rest)
            taken += count

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


class TraceLog(Sequence[Trace]):
    """Traces that can be added to, of which only the latest few stay in memory."""

    def __init__(self, traces: Iterable[Trace] = (), spool: Spool | None = None) -> None:
        """Begin a log. Several may share a spool, so that a long sweep does not hold a file open for each trial."""
        self._spool = spool or Spool()
        self._blocks: list[_Block] = []
        self._starts = [0]  # the index of each block's first trace, and then that of the first in memory
        self._latest: list[Trace] = []
        self._latest_ticks = 0
        self._has_disk = True
        self._opened: tuple[int, list[Trace]] = -1, []  # the block that was last indexed, and its traces
        self.extend(traces)

    def extend(self, traces: Iterable[Trace]) -> None:
        for trace in traces:
            self._latest.append(trace)
            self._latest_ticks += len(trace.ticks)
            if self._has_disk and (len(self._latest) >= _BLOCK_TRACES or self._latest_ticks >= _BLOCK_TICKS):
                self._store_latest()

    def _store_latest(self) -> None:
        try:
            block = _Block(self._spool, self._latest)
        except OSError:  # With no room for temporary files, using more memory is better than ending the trial.
            self._has_disk = False
            return
        end = len(self)
        # One statement with no calls in it, so that Ctrl-C cannot leave a trace in two places.
        self._blocks, self._starts, self._latest = [*self._blocks, block], [*self._starts, end], []
        self._latest_ticks = 0

    def blocks(self) -> Iterator[tuple[int, Sequence[Trace]]]:
        """Yield runs of traces that are small enough to work on at once, each with the index of its first."""
        blocks: list[Sequence[Trace]] = [*self._blocks, self._latest]
        return zip(self._starts, blocks, strict=True)

    def __len__(self) -> int:
        return self._starts[-1] + len(self._latest)

    def __iter__(self) -> Iterator[Trace]:
        return (trace for _, block in self.blocks() for trace in block)

    def __getitem__(self, index: Any) -> Any:
        place = range(len(self))[index]
        if isinstance(place, range):
            return [self[one] for one in place]
        number = bisect_right(self._starts, place) - 1
        if number == len(self._blocks):
            return self._latest[place - self._starts[number]]
        if self._opened[0] != number:
            self._opened = number, list(self._blocks[number])
        return self._opened[1][place - self._starts[number]]

    def __reduce__(self) -> tuple[Any, ...]:
        return TraceLog, (list(self),)

"""A traffic trace as it is replayed. It needs only the standard library, since it is sent to workers."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tokenpace.records.spool import Spool

BLOCK_TOKENS = 512

# BurstGPT marks a failed request by an output of 0 tokens. In other formats, that is `no_output`.
Omission = Literal["failed", "no_input", "no_output"]


class Column(Sequence[Any]):
    """An array that is kept in a spool, so that neither the parent nor a worker holds a long trace in memory."""

    def __init__(self, spool: Spool, values: array[Any]) -> None:
        self._spool, self._typecode, self._itemsize, self._length = spool, values.typecode, values.itemsize, len(values)
        self._offset = spool.append(values)[0]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self.read(range(self._length)[index], 1)[0]

    def read(self, start: int = 0, count: int | None = None) -> array[Any]:
        """Return so many values from a place on, or all of them."""
        size = self._itemsize * (self._length - start if count is None else count)
        return array(self._typecode, self._spool.read(self._offset + self._itemsize * start, size))


@dataclass(frozen=True, repr=False)
class TrafficTrace:
    """Requests in order of arrival. Every column but `block_ids` has one item for each."""

    format: str  # Mooncake, Azure or BurstGPT
    arrivals: Column  # seconds from the first, to the microsecond
    input_tokens: Column
    output_tokens: Column
    lines: Column  # where each row is in the file
    block_ids: Column  # in the file's order, so that sorting needs no second copy of the largest column
    block_offsets: Column
    block_counts: Column
    digest: str  # of the requests, however the file spells them
    left_out: dict[Omission, array[int]]  # the lines of the rows that cannot be sent
    was_unsorted: bool
    coarse_step_s: float | None  # If the timestamps look rounded, the step that they were rounded to.

    def __len__(self) -> int:
        return len(self.arrivals)

    def blocks(self, row: int) -> array[int]:
        """Return an id for each `BLOCK_TOKENS` of a row's input, or none if unknown. Equal ids are equal text."""
        return self.block_ids.read(self.block_offsets[row], self.block_counts[row])

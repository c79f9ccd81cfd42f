"""A traffic trace as it is replayed. It needs only the standard library, since it is sent to workers."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from typing import Literal

BLOCK_TOKENS = 512

# BurstGPT marks a failed request by an output of 0 tokens. In other formats, that is `no_output`.
Omission = Literal["failed", "no_input", "no_output"]


@dataclass(frozen=True, repr=False)
class TrafficTrace:
    """Requests in order of arrival. Every array but `block_ids` has one item for each."""

    format: str  # Mooncake, Azure or BurstGPT
    arrivals: array[float]  # seconds from the first, to the microsecond
    input_tokens: array[int]
    output_tokens: array[int]
    lines: array[int]  # where each row is in the file
    block_ids: array[int]  # in the file's order, so that sorting needs no second copy of the largest array
    block_offsets: array[int]
    block_counts: array[int]
    digest: str  # of the requests, however the file spells them
    left_out: dict[Omission, array[int]]  # the lines of the rows that cannot be sent
    was_unsorted: bool
    coarse_step_s: float | None  # If the timestamps look rounded, the step that they were rounded to.

    def __len__(self) -> int:
        return len(self.arrivals)

    def blocks(self, row: int) -> array[int]:
        """Return an id for each `BLOCK_TOKENS` of a row's input, or none if unknown. Equal ids are equal text."""
        start = self.block_offsets[row]
        return self.block_ids[start : start + self.block_counts[row]]

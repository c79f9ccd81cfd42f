"""A traffic trace, and the requests that replay it. Workers import this, so it uses only the standard library."""

from __future__ import annotations

import struct
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from itertools import accumulate
from mmap import mmap
from random import Random
from typing import Any, Literal

from tokenpace.prompts.chats import ServerLexicon
from tokenpace.prompts.lexicon import Lexicon
from tokenpace.records import Request

BLOCK_TOKENS = 512
_POOL_WORDS = 1 << 16
_ENOUGH_WORDS = 100
_DISTINCT_TOKENS = 6  # So many open each block, drawn one by one, so that no two blocks begin alike.
_SEEN_BITS = 1 << 28

# BurstGPT marks a failed request by an output of 0 tokens. In other formats, that is `no_output`.
Omission = Literal["failed", "no_input", "no_output"]


@dataclass(frozen=True, repr=False)
class TrafficTrace:
    """Recorded requests in order of arrival, as columns of numbers."""

    format: str  # Mooncake, Azure or BurstGPT
    arrivals: array[float]  # seconds from the first, to the microsecond
    input_tokens: array[int]
    output_tokens: array[int]
    lines: array[int]  # where each row is in the file
    block_ids: array[int]  # one row's after another's
    block_offsets: array[int]  # where each row's ids begin, and then where the last row's end
    digest: str  # of the requests, however the file spells them
    left_out: dict[Omission, array[int]]  # the lines of the rows that cannot be sent
    was_unsorted: bool
    coarse_step_s: float | None  # If the timestamps look rounded, the step that they were rounded to.

    def __len__(self) -> int:
        return len(self.arrivals)

    def blocks(self, row: int) -> array[int]:
        """Return an id for each `BLOCK_TOKENS` of a row's input, or none if unknown. Equal ids are equal text."""
        return self.block_ids[self.block_offsets[row] : self.block_offsets[row + 1]]


class _TextPool:
    """Random words, from which blocks are cut. Drawing each word of a long prompt would make its request late."""

    def __init__(self, lexicon: Lexicon, seed: str) -> None:
        single = [word for word in lexicon.words if word[1] == 1]
        words = Random(seed).choices(single if len(single) >= _ENOUGH_WORDS else lexicon.words, k=_POOL_WORDS)
        self._lexicon, self._seed, self._filler = lexicon, seed, single[0][0]
        self._text = "".join(word for word, _ in words)
        self._offsets = array("I", accumulate((len(word) for word, _ in words), initial=0))
        self._tokens = array("I", accumulate((cost for _, cost in words), initial=0))

    def block(self, name: str, tokens: int, is_first: bool) -> str:
        """Return the text of a block. Blocks of one name begin alike, whatever their lengths."""
        digest = blake2b(f"{self._seed}/{name}".encode(), digest_size=4 * (_DISTINCT_TOKENS + 2)).digest()
        opener, rest, *singles = struct.unpack(f"<{_DISTINCT_TOKENS + 2}I", digest)
        parts = []
        if is_first:
            parts.append(self._lexicon.openers[opener % len(self._lexicon.openers)])
            tokens = max(0, tokens - self._lexicon.least)
        parts += [self._cut(place, 1) for place in singles[:tokens]]
        return "".join([*parts, self._cut(rest, max(0, tokens - len(singles)))])

    def _cut(self, place: int, tokens: int) -> str:
        first = place % (_POOL_WORDS - BLOCK_TOKENS)
        wanted = self._tokens[first] + tokens
        last = bisect_right(self._tokens, wanted, first, first + tokens + 1) - 1
        return self._text[self._offsets[first] : self._offsets[last]] + self._filler * (wanted - self._tokens[last])


class _Sharing:
    """Counts how many of each request's tokens a perfect prefix cache would hold, as far as it is asked."""

    def __init__(self, trace: TrafficTrace, rows: Sequence[int]) -> None:
        self._trace, self._rows = trace, rows
        self._seen = mmap(-1, _SEEN_BITS // 8)  # A set of millions of ids would take gigabytes.
        self._shared = array("I")

    def __getitem__(self, position: int) -> int:
        while len(self._shared) <= position:
            row = self._rows[len(self._shared)]
            bits = [divmod(block % _SEEN_BITS, 8) for block in self._trace.blocks(row)]
            held = next((n for n, (byte, bit) in enumerate(bits) if not self._seen[byte] >> bit & 1), len(bits))
            self._shared.append(min(held * BLOCK_TOKENS, self._trace.input_tokens[row]))
            for byte, bit in bits[held:]:
                self._seen[byte] |= 1 << bit
        return self._shared[position]


@dataclass(frozen=True)
class TraceRequests(Sequence[Request]):
    """Some of a trace's rows as requests. Another seed gives the same sharing in fresh text."""

    trace: TrafficTrace
    rows: Sequence[int]
    lexicon: ServerLexicon
    seed: str

    @cached_property
    def _pool(self) -> _TextPool:
        return _TextPool(self.lexicon.bare, self.seed)

    @cached_property
    def _sharing(self) -> _Sharing | None:
        return _Sharing(self.trace, self.rows) if self.trace.block_ids else None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        row = self.rows[index]
        tokens, ids = max(self.trace.input_tokens[row], self.lexicon.least), self.trace.blocks(row)
        # The template's tokens come off the end. A server caches whole pages of tokens, so a shared block that was
        # even one token short would lose a page.
        text_tokens, parts = tokens - self.lexicon.added, []
        for number, start in enumerate(range(0, text_tokens, BLOCK_TOKENS)):
            name = str(ids[number]) if number < len(ids) else f"{row}/{number}"
            parts.append(self._pool.block(name, min(BLOCK_TOKENS, text_tokens - start), is_first=not number))
        shared = self._sharing[index] if self._sharing else None
        return Request("".join(parts), self.trace.output_tokens[row], tokens, shared, line=self.trace.lines[row])

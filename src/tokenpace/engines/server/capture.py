"""One response as it arrived: raw bytes and their times, to be parsed once the clock has stopped."""

import zlib
from array import array
from collections.abc import Iterator
from io import BytesIO
from itertools import chain
from time import perf_counter

from tokenpace.engines.server.events import MAX_EVENT_BYTES

_DONE = (b"data: [DONE]\n\n", b"data: [DONE]\r\n\r\n")
_BLOCK_BYTES = 1 << 17
_BYTES_A_TOKEN = 4096  # room for log-probabilities


class Capture:
    def __init__(self, max_tokens: int, due: float | None = None) -> None:
        self.max_tokens = max_tokens
        self.due = due
        self.sent = perf_counter()  # set again when the request is written
        self.status: int | None = None
        self.error: str | None = None
        self._times = array("d")
        self._sizes = array("I")
        self._blocks: list[bytes] = []
        self._unpacked: list[bytes] = []
        self._size = 0
        self._allowed = 2 * MAX_EVENT_BYTES + _BYTES_A_TOKEN * max_tokens

    def add(self, time: float, chunk: bytes) -> bool:
        """The hot path. Returns whether more is wanted."""
        self._times.append(time)
        self._unpacked.append(chunk)
        self._size += len(chunk)
        if self._size > _BLOCK_BYTES:
            self.pack()
            if self._allowed < 0:
                self.error = "bad stream: it went on far past the tokens asked for"
                return False
        return not chunk.endswith(_DONE)

    def pack(self) -> None:
        """Chunks are nearly all boilerplate, so packed they take about as much room as their times."""
        self._sizes.extend(map(len, self._unpacked))
        self._blocks.append(zlib.compress(b"".join(self._unpacked), 1))
        self._unpacked.clear()
        self._allowed, self._size = self._allowed - self._size, 0

    def chunks(self) -> Iterator[tuple[float, bytes]]:
        body = BytesIO(b"".join(map(zlib.decompress, self._blocks)))
        return zip(self._times, chain(map(body.read, self._sizes), self._unpacked), strict=True)

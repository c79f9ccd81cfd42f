"""Reads the streams that await their first token ahead of the rest."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from selectors import EVENT_READ, DefaultSelector
from time import perf_counter
from weakref import WeakKeyDictionary

_PERIOD = 0.0005  # seconds between looks


class FirstReads:
    """Watches the streams that await their first token, and reads them in the midst of a turn of the event loop.

    With a thousand streams, one turn takes about 10 ms, and a token may wait that long to be read. The delay is spread
    over a whole answer in TPOT, but would go into TTFT in full. The event loop later finds nothing left to read.
    """

    def __init__(self) -> None:
        self.next_look = 0.0  # on the clock of `perf_counter`
        self._selector = DefaultSelector()

    def watch(self, descriptor: int, receive: Callable[[bytes], None]) -> None:
        """Watch a plain socket. It must be forgotten before it is closed."""
        self._selector.register(descriptor, EVENT_READ, receive)

    def forget(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def look(self, now: float) -> None:
        """Read whatever has come. The end of a connection is left for the event loop to find."""
        self.next_look = float("inf")  # A stream that is given its bytes must not start another look.
        try:
            for key, _ in self._selector.select(0):
                data = b""
                with suppress(OSError):
                    data = os.read(key.fd, 1 << 16)
                if data:
                    key.data(data)
        finally:
            self.next_look = now + _PERIOD


_by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, FirstReads] = WeakKeyDictionary()


def of_this_loop() -> FirstReads:
    if (loop := asyncio.get_running_loop()) not in _by_loop:
        _by_loop[loop] = FirstReads()
    return _by_loop[loop]


def look_if_due() -> None:
    """Read any first tokens that have come. Call it between slow pieces of work, such as starting requests."""
    if (now := perf_counter()) > (own := of_this_loop()).next_look:
        own.look(now)

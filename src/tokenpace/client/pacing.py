"""Starts requests on time, and without holding up the streams that are under way."""

import asyncio
from collections import deque
from math import ceil
from time import perf_counter

TIMER_STEP = 0.001  # the resolution of libuv's timers
_ADMISSION_PERIOD = 0.001


class StartThrottle:
    """Lets only a few requests start in each turn of the event loop, which reads its sockets between turns.

    Starting a request costs as much as reading dozens of tokens. When many streams end together,
    starting all their successors at once would stamp everyone else's tokens late.
    """

    def __init__(self) -> None:
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def wait(self) -> None:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            self._last = perf_counter()
            loop.call_soon(self._admit)
        self._waiting.append(turn := loop.create_future())
        await turn

    def _admit(self) -> None:
        # A long turn admits more, or a busy loop would never catch up.
        elapsed, self._last = perf_counter() - self._last, perf_counter()
        for _ in range(min(len(self._waiting), ceil(elapsed / _ADMISSION_PERIOD))):
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._admit)


async def until(moment: float) -> None:
    """Sleep until this reading of `perf_counter`, more exactly than a timer can."""
    while (left := moment - perf_counter()) > 0:
        await asyncio.sleep(max(0.0, left - TIMER_STEP))  # The last step is too short for a timer.

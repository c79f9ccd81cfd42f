"""Sends a job's requests, in a closed or an open loop, and watches whether the client keeps up."""

import asyncio
from array import array
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import ceil
from statistics import fmean
from tempfile import TemporaryFile
from time import perf_counter, process_time

import aiohttp
import uvloop
from yarl import URL

from tokenpace.client.capture import Capture
from tokenpace.client.http import Client, Hold
from tokenpace.records import Job, Readings, Request

_CONNECT_AHEAD = 0.25  # seconds before a request is due
_FIRST_WAVE_WAIT = 3.0  # Waiting longer for the slowest connection would get the others closed as idle.
_TIMER_STEP = 0.001  # the resolution of libuv's timers
_WATCH_PERIOD = 0.004
_ADMISSION_PERIOD = 0.001
_PACKING_SHARE = 100  # One in this many finished captures is packed at a time.
_PREBUILT_BYTES = 64 << 20
_PREBUILT_WAVES = 8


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


class Driver:
    """Sends one job's requests and captures the responses.

    The constructor builds as many request bodies as it can, so that this work is outside the clock.
    """

    def __init__(
        self, client: Client, url: URL, job: Job, body: Callable[[Request], bytes], watch_period: float = _WATCH_PERIOD
    ) -> None:
        self._watch_period = watch_period
        self._client, self._url, self._job, self._body = client, url, job, body
        self._width = min(job.case.concurrency or job.case.batch_size or 1, len(job.requests))
        self._bodies: dict[int, tuple[bytes, int]] = {}
        self._captures: list[Capture] = []
        self._spool = TemporaryFile()  # noqa: SIM115 (it lives as long as its captures)
        self._finished: deque[Capture] = deque()
        self._lags = array("d")
        size = 0
        for index in range(_PREBUILT_WAVES * self._width if job.duration else len(job.requests)):
            self._bodies[index] = self._build(index)
            size += len(self._bodies[index][0])
            if size > _PREBUILT_BYTES and index >= self._width:
                break

    def _build(self, index: int) -> tuple[bytes, int]:
        request = self._job.requests[index]
        return self._body(request), request.max_tokens

    def run(self, progress: Callable[[str], None]) -> list[Capture]:
        """Run the job, and return a capture for each request."""
        uvloop.run(self._run(progress))
        for capture in self._captures:  # A request that never connected must not date from before the trial.
            capture.sent = max(capture.sent, self._start)
        return self._captures

    def lag(self) -> Readings:
        """How late the event loop ran during the job, and the share of a core that it used."""
        lags = sorted(self._lags) or [0.0]
        mean, p99 = fmean(lags), lags[int(0.99 * len(lags))]
        return {"client_lag_mean_s": mean, "client_lag_p99_s": p99, "client_cores": self._busy}

    async def _run(self, progress: Callable[[str], None]) -> None:
        self._go = asyncio.Event()
        async with self._client.session() as session, asyncio.TaskGroup() as tasks:
            watch = tasks.create_task(self._watch(progress))
            await (self._closed_loop(session) if self._job.due is None else self._open_loop(session))
            self._busy = (process_time() - self._cpu_at_start) / (perf_counter() - self._start)
            watch.cancel()

    def _begin(self) -> None:
        if not self._go.is_set():
            self._start, self._cpu_at_start = perf_counter(), process_time()
            self._go.set()

    async def _send(self, session: aiohttp.ClientSession, hold: Hold | None = None, due: float | None = None) -> None:
        index = len(self._captures)
        body, max_tokens = self._bodies.pop(index) if index in self._bodies else self._build(index)
        self._captures.append(capture := Capture(max_tokens, due, self._spool))
        await self._client.stream(session, self._url, body, capture, hold)
        self._finished.append(capture)

    def _has_more(self) -> bool:
        is_late = self._job.duration and perf_counter() - self._start >= self._job.duration
        return len(self._captures) < len(self._job.requests) and not is_late

    async def _closed_loop(self, session: aiohttp.ClientSession) -> None:
        """Keep a fixed number of requests under way, replacing each as it ends."""
        connected: set[int] = set()
        throttle = StartThrottle()

        async def join_first_wave(number: int) -> None:
            """Wait until all streams have connected, since connecting would delay the reading of first tokens."""
            connected.add(number)
            if len(connected) == self._width:
                self._begin()
            await self._go.wait()
            await throttle.wait()

        async def user(number: int) -> None:
            await self._send(session, partial(join_first_wave, number))
            await join_first_wave(number)  # The others must not wait for one that failed to connect.
            while self._has_more():
                await self._send(session)
                await throttle.wait()

        asyncio.get_running_loop().call_later(_FIRST_WAVE_WAIT, self._begin)
        await asyncio.gather(*map(user, range(self._width)))

    async def _open_loop(self, session: aiohttp.ClientSession) -> None:
        """Start each request when it is due, however many are still under way."""
        self._begin()
        async with asyncio.TaskGroup() as tasks:
            for offset in self._job.due or ():
                due = self._start + _CONNECT_AHEAD + offset
                await asyncio.sleep(due - _CONNECT_AHEAD - perf_counter())
                tasks.create_task(self._send(session, partial(_until, due), due))

    async def _watch(self, progress: Callable[[str], None]) -> None:
        """Measure the event loop's lag, pack finished captures and report progress.

        A timer fires late by as much as a token that arrived at that moment would be stamped late.
        """
        await self._go.wait()
        reported = perf_counter()
        with suppress(asyncio.CancelledError):
            while True:
                expected = perf_counter() + self._watch_period + _TIMER_STEP
                await asyncio.sleep(self._watch_period)
                now = perf_counter()
                self._lags.append(max(0.0, now - expected))
                for _ in range(ceil(len(self._finished) / _PACKING_SHARE)):
                    self._finished.popleft().pack()
                if now - reported >= 1:
                    reported = now
                    progress(f"{len(self._captures):,} requests sent")


async def _until(moment: float) -> None:
    """Sleep until this reading of `perf_counter`, more exactly than a timer can."""
    while (left := moment - perf_counter()) > 0:
        await asyncio.sleep(max(0.0, left - _TIMER_STEP))  # The last step is too short for a timer.

"""Fetches a server's Prometheus page during a trial, and leaves the parsing until afterwards."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import perf_counter

import aiohttp
from yarl import URL

from tokenpace.client.http import Client, http_url
from tokenpace.client.server_metrics import PageError, ServerMetrics, parse_page
from tokenpace.errors import InputError

MAX_PAGE_BYTES = 4_000_000
MAX_KEPT_BYTES = 32_000_000
_BYTES_BESIDE_PAGE = 128  # what Python needs to hold a page and its time
_MAX_REDIRECTS = 3
_REDIRECTS = (301, 302, 303, 307, 308)
_TEMPORARY_STATUSES = (408, 429, 500, 502, 503, 504)


class _LastingError(PageError):
    """A failure that asking again would not mend."""


def metrics_url(root: URL, given: str | None = None) -> URL:
    """Return the page's URL, given a URL, a path on the server, or nothing. A bare host stands for its /metrics."""
    given = given or "/metrics"
    try:
        url = http_url(str(root.join(URL(given))) if given.startswith("/") else given)
    except ValueError:
        raise InputError(f"--server-metrics {given} is not an http or https URL, or a path such as /metrics") from None
    return url.with_path("/metrics").with_query(url.query) if url.path == "/" and given[-1] != "/" else url


def _origin(url: URL) -> tuple[str, str | None, int | None]:
    return url.scheme, url.host, url.port


class MetricsSampler:
    """Samples the page during one trial. A page that cannot be read is a failure in the result, never an exception."""

    def __init__(self, client: Client, url: URL, period: float = 1.0, timeout: float = 5.0) -> None:
        self._client, self._url, self._period, self._timeout = client, url, period, timeout
        # The trial's own session would send the key to any origin.
        self._keyless = Client(url)
        self._pages: list[tuple[float, bytes]] = []
        self._kept_bytes = 0
        self._failures: Counter[str] = Counter()
        self._has_given_up = False

    @asynccontextmanager
    async def sampling(self) -> AsyncIterator[None]:
        """Fetch the page before the block, once a period during it, and after it unless it raises."""
        async with self._keyless.session() as session:
            await self._sample(session)
            repeating = asyncio.create_task(self._repeat(session))
            try:
                yield
            finally:
                repeating.cancel()
                await asyncio.wait([repeating])
            await self._sample(session)

    def result(self) -> ServerMetrics:
        """Parse the pages. Call this once the trial's clock has stopped."""
        times, readings, failures = [], [], self._failures.copy()
        for time, page in self._pages:
            try:
                readings.append(parse_page(page))
                times.append(time)
            except PageError as error:
                failures[str(error)] += 1
        return ServerMetrics(times, readings, dict(failures))

    async def _repeat(self, session: aiohttp.ClientSession) -> None:
        while not self._has_given_up:
            await asyncio.sleep(self._period)
            await self._sample(session)

    async def _sample(self, session: aiohttp.ClientSession) -> None:
        if self._has_given_up:
            return
        try:
            async with asyncio.timeout(self._timeout):
                self._keep(*await self._fetch(session))
        except PageError as error:
            self._failures[str(error)] += 1
            self._has_given_up = isinstance(error, _LastingError) and not self._pages
        except TimeoutError:
            self._failures[f"no answer within {self._timeout:g} s"] += 1
        except aiohttp.ClientConnectorError as error:
            self._failures[f"cannot connect ({type(error.os_error).__name__})"] += 1
        except (aiohttp.ClientError, ValueError) as error:  # Their text may quote the URL, and so a secret.
            self._failures[f"the request failed ({type(error).__name__})"] += 1

    async def _fetch(self, session: aiohttp.ClientSession) -> tuple[float, bytes]:
        """Return the page, and the time at which the server began to send it."""
        url, server = self._url, _origin(self._client.root)
        for _ in range(_MAX_REDIRECTS + 1):
            headers = self._client.headers if _origin(url) == server else {}
            async with session.get(url, headers=headers, proxy=self._keyless.proxy, allow_redirects=False) as response:
                if response.status not in _REDIRECTS:
                    return perf_counter(), await _read_page(response, is_own_origin=_origin(url) == server)
                url = url.join(URL(response.headers.get("Location", "")))
            if _origin(url) != _origin(self._url):
                target = url.with_user(None).with_query(None) if url.host else url.scheme
                raise _LastingError(f"it redirects to another origin, which must be named to be read: {target!s:.200}")
        raise _LastingError("it redirects too many times")

    def _keep(self, time: float, page: bytes) -> None:
        """Keep a page. When they outgrow their room, drop every other one and fetch half as often."""
        self._pages.append((time, page))
        self._kept_bytes += len(page) + _BYTES_BESIDE_PAGE
        while self._kept_bytes > MAX_KEPT_BYTES and len(self._pages) > 2:
            del self._pages[1:-1:2]  # The first and the last give the counters' increase.
            self._kept_bytes = sum(len(kept) + _BYTES_BESIDE_PAGE for _, kept in self._pages)
            self._period *= 2


async def _read_page(response: aiohttp.ClientResponse, is_own_origin: bool) -> bytes:
    status = response.status
    if status in _TEMPORARY_STATUSES:
        raise PageError(f"HTTP {status}")
    if status in (401, 403):
        cause = "the key was refused or is missing" if is_own_origin else "the key goes only to the server's own origin"
        raise _LastingError(f"HTTP {status}: {cause}")
    if status in (404, 501):
        raise _LastingError(f"HTTP {status}: no such page (llama-server needs --metrics, and SGLang --enable-metrics)")
    if status != 200:
        raise _LastingError(f"HTTP {status}")
    if response.content_type == "text/html":
        raise _LastingError("it is a web page, not a Prometheus page")
    page = bytearray()
    async for piece in response.content.iter_any():
        page += piece
        if len(page) > MAX_PAGE_BYTES:
            raise _LastingError(f"the page is over {MAX_PAGE_BYTES / 1e6:g} MB")
    return bytes(page)

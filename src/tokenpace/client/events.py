"""Server-sent events, from bytes that may have been split anywhere."""

from collections.abc import Iterable, Iterator

MAX_EVENT_BYTES = 16_000_000


class StreamError(Exception):
    """Why a request failed, as "cause: detail"."""


def _lines(chunks: Iterable[tuple[float, bytes]]) -> Iterator[tuple[float, bytes]]:
    begun: list[bytes] = []
    time, after_return = 0.0, False
    for time, chunk in chunks:
        if not chunk:
            continue
        skip, after_return = after_return and chunk.startswith(b"\n"), chunk.endswith(b"\r")  # a split CRLF
        lines = chunk[skip:].splitlines()
        rest = None if not lines or chunk.endswith((b"\n", b"\r")) else lines.pop()
        for line in lines:
            yield time, b"".join([*begun, line]) if begun else line
            begun = []
        if rest:
            begun.append(rest)
    if begun:
        yield time, b"".join(begun)


def events(chunks: Iterable[tuple[float, bytes]]) -> Iterator[tuple[float, bytes, bytes]]:
    """Each event's arrival time, name and data. It has arrived when its last line of data has."""
    arrived, name, data, size = 0.0, b"", [], 0
    for time, line in _lines(chunks):
        if line:
            size += len(line)
            if size > MAX_EVENT_BYTES:
                raise StreamError(f"bad stream: an event is over {MAX_EVENT_BYTES // 10**6} MB")
            field, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
            if field == b"data" or field == b"error":  # older llama-servers have a field for errors
                arrived, name = time, field if field == b"error" else name
                data.append(value.strip())
            elif field == b"event":
                name = value.strip()
            continue
        if data:
            yield arrived, name, b"\n".join(data)
        name, data, size = b"", [], 0
    if data:
        yield arrived, name, b"\n".join(data)

"""An OpenAI-compatible server with known timings, which keeps its own record of them at /record.

It answers after TTFT seconds, then sends a token every TPOT seconds. Its arguments are the port, and the address to
listen on if that is not loopback.
"""

import asyncio
import json
import sys
from collections import defaultdict
from statistics import median
from time import perf_counter

import uvloop

TTFT, TPOT, STEP = 0.1, 0.01, 0.001
LONGEST_LIFE = 3600
due: dict[int, list["Connection"]] = defaultdict(list)
record: list[tuple[float, float]] = []


def event(choices: list, **more: object) -> bytes:
    fields = {"id": "chatcmpl-0123456789abcdef", "object": "chat.completion.chunk", "created": 1, "model": "timed"}
    return chunk(b"data: %b\n\n" % json.dumps(fields | {"choices": choices} | more).encode())


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


TOKENS = [event([{"index": 0, "delta": {"content": f" word{n}"}, "finish_reason": None}]) for n in range(997)]
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


class Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport, self.received = transport, b""

    def data_received(self, data: bytes) -> None:
        self.received += data
        head, found, body = self.received.partition(b"\r\n\r\n")
        length = int(head.lower().partition(b"content-length:")[2].partition(b"\r")[0] or 0) if found else 0
        if not found or len(body) < length:
            return
        self.received, self.arrived = b"", perf_counter()
        if head.startswith(b"POST"):
            request = json.loads(body)
            self.total, self.sent = request.get("max_tokens") or request.get("max_completion_tokens") or 200, 0
            self.prompt_tokens = len(str(request.get("messages", "")).split())
            self.transport.write(HEAD)
            self.slot = int((self.arrived + TTFT) / STEP) + 1
            due[self.slot].append(self)
            return
        answer = {"data": [{"id": "timed"}]}
        if b"/record" in head:
            answer = {"ttft_ms": 1000 * median(t for t, _ in record), "tpot_ms": 1000 * median(t for _, t in record)}
            record.clear()
        body = json.dumps(answer).encode()
        self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n")
        self.transport.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))

    def step(self, lateness: float) -> None:
        if self.transport.is_closing():
            return
        if not self.sent:
            self.first = perf_counter()
        # One core cannot make 100,000 writes a second, so tokens that are overdue go out together.
        count = min(self.total - self.sent, 1 + int(lateness / TPOT)) if self.sent else 1
        self.transport.write(TOKENS[(self.slot * 31) % len(TOKENS)] * count)
        self.sent += count
        if self.sent < self.total:
            self.slot += count * round(TPOT / STEP)
            due[self.slot].append(self)
            return
        if self.total > 1:
            record.append((self.first - self.arrived, (perf_counter() - self.first) / (self.total - 1)))
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.total}
        usage["total_tokens"] = self.prompt_tokens + self.total
        finish = event([{"index": 0, "delta": {}, "finish_reason": "length"}])
        self.transport.write(finish + event([], usage=usage) + chunk(b"data: [DONE]\n\n") + chunk(b""))


async def serve(port: int, host: str = "127.0.0.1") -> None:
    await asyncio.get_running_loop().create_server(Connection, host, port, backlog=4096)
    slot, end = int(perf_counter() / STEP), perf_counter() + LONGEST_LIFE
    while (now := perf_counter()) < end:
        if slot * STEP <= now:
            for connection in due.pop(slot, ()):
                connection.step(now - slot * STEP)
            slot += 1
        await asyncio.sleep(0 if due or slot * STEP <= now else STEP)  # it has a core to itself


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), *sys.argv[2:]))

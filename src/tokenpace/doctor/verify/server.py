"""A chat server on loopback that streams its tokens at set times."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from time import perf_counter, sleep
from typing import Any

MODEL = "planted"  # With no slash in it, the client does not look for a tokenizer on the Hub.


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    ttft_s: float
    tpot_s: float


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        began, tokens = perf_counter(), body.get("max_tokens") or body["max_completion_tokens"]
        usage = {"prompt_tokens": len(body["messages"][-1]["content"].split()), "completion_tokens": tokens}
        with suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            self._send({"role": "assistant"})  # It comes at once, and is no token.
            for number in range(tokens):
                _sleep_until(began + self.server.ttft_s + number * self.server.tpot_s)
                self._send({"content": " word"})
            self._send({}, "length", usage=usage)
            self.wfile.write(b"data: [DONE]\n\n")

    def _send(self, delta: dict[str, str], finish: str | None = None, **more: Any) -> None:
        chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **more}
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def log_message(self, format: str, *arguments: Any) -> None:
        """Keep the requests off the user's terminal."""


def _sleep_until(moment: float) -> None:
    """Sleep half of what is left at a time, since macOS lets a sleep overshoot by a share of its length."""
    while (left := moment - perf_counter()) > 0:
        sleep(left / 2)


@contextmanager
def serving(ttft_s: float, tpot_s: float) -> Iterator[str]:
    """Serve on a free port of loopback, and yield the URL."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.ttft_s, server.tpot_s = ttft_s, tpot_s
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()

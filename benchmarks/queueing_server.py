"""An OpenAI-compatible server of known capacity: so many slots, each with a fixed pace, and a queue for the rest.

A word is a token. It serves vLLM's gauges at /metrics, and at /arrivals the moment that each request reached it.
"""

import argparse
import asyncio
import heapq
import json
from time import perf_counter

import uvloop
from aiohttp import web

LONGEST_LIFE = 3600


def event(choices: list, **more: object) -> bytes:
    return b"data: %b\n\n" % json.dumps({"choices": choices, **more}).encode()


TOKEN = event([{"delta": {"content": " word"}}])
FINISH = event([{"delta": {}, "finish_reason": "length"}])


class QueueingServer:
    def __init__(self, slots: int, prefill: float, step: float) -> None:
        self.slots, self.prefill, self.step = slots, prefill, step
        self.free_at: list[float] = []  # when each slot that has been used is next free
        self.running = self.waiting = 0
        self.arrivals: list[float] = []

    async def answer(self, request: web.Request) -> web.StreamResponse:
        body = await request.read()
        self.arrivals.append(now := perf_counter())
        tokens = int(body.rpartition(b'"max_tokens": ')[2].partition(b"}")[0].partition(b",")[0])
        # The schedule is worked out beforehand, so that a late timer cannot lower the capacity.
        has_free_slot = self.free_at and (len(self.free_at) == self.slots or self.free_at[0] <= now)
        start = max(now, heapq.heappop(self.free_at)) if has_free_slot else now
        heapq.heappush(self.free_at, start + self.prefill + (tokens - 1) * self.step)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self.waiting += 1
        await asyncio.sleep(start - perf_counter())
        self.waiting, self.running = self.waiting - 1, self.running + 1
        try:
            await response.prepare(request)
            for number in range(tokens):
                await asyncio.sleep(start + self.prefill + number * self.step - perf_counter())
                await response.write(TOKEN)
            usage = {"prompt_tokens": body.count(b" "), "completion_tokens": tokens}
            await response.write(FINISH + event([], usage=usage) + b"data: [DONE]\n\n")
        except ConnectionError:
            pass  # The client was interrupted.
        self.running -= 1
        return response

    async def page(self, request: web.Request) -> web.Response:
        if request.path == "/metrics":
            return web.Response(
                text=f"vllm:num_requests_running {self.running}\nvllm:num_requests_waiting {self.waiting}\n"
            )
        return web.json_response(self.arrivals if request.path == "/arrivals" else {"data": [{"id": "queueing"}]})


async def serve(port: int, server: QueueingServer) -> None:
    app = web.Application(client_max_size=1 << 26)
    app.add_routes([web.post("/v1/chat/completions", server.answer), web.get("/{_:.*}", server.page)])
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    await asyncio.sleep(LONGEST_LIFE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("--slots", type=int, default=10**6)
    parser.add_argument("--prefill", type=float, default=0.1, help="seconds to the first token")
    parser.add_argument("--step", type=float, default=0.02, help="seconds between tokens")
    given = parser.parse_args()
    uvloop.run(serve(given.port, QueueingServer(given.slots, given.prefill, given.step)))

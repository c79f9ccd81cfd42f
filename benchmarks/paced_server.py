"""An OpenAI-compatible server that sleeps for a known time. Its arguments are the port, and how many times as long."""

import asyncio
import json
import sys
from time import perf_counter

from aiohttp import web

TTFT, TPOT = 0.1, 0.01


def event(**fields: object) -> bytes:
    return f"data: {json.dumps(fields)}\n\n".encode()


async def answer(request: web.Request) -> web.StreamResponse:
    arrived, body = perf_counter(), await request.json()
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for token in range(body["max_tokens"]):
        await asyncio.sleep(arrived + float(sys.argv[2]) * (TTFT + token * TPOT) - perf_counter())
        await response.write(event(choices=[{"delta": {"content": " word"}}]))
    usage = {"prompt_tokens": len(body["messages"][0]["content"].split()), "completion_tokens": body["max_tokens"]}
    await response.write(event(choices=[{"delta": {}, "finish_reason": "length"}], usage=usage) + b"data: [DONE]\n\n")
    return response


async def models(_: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": "paced"}]})


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/chat/completions", answer)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None)

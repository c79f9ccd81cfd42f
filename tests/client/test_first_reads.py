"""A stream's first token is read ahead of the other streams' later ones."""

import asyncio
import gc
import time

import psutil
import uvloop
from yarl import URL

from tokenpace.client.capture import Capture
from tokenpace.client.http import Client

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
TOKEN, DONE = b"data: {}\n\n", b"data: [DONE]\n\n"
STREAMS = 12


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class SlowCapture(Capture):
    """It makes each turn of the event loop long, as a thousand streams would."""

    def add(self, when, data):
        time.sleep(0.001)
        return super().add(when, data)


async def captures_of_a_late_starter():
    """The last stream's first token is written after all the others' fourth, in one turn of the event loop."""
    writers, captures, tasks = [], [SlowCapture(4) for _ in range(STREAMS)], []

    async def answer(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(HEAD)
        writers.append(writer)

    async def write_and_wait(some, data):
        reads = sum(capture.reads for capture in captures)
        for writer in some:
            writer.write(chunk(data))
        while sum(capture.reads for capture in captures) < reads + len(some):
            await asyncio.sleep(0.001)

    server = await asyncio.start_server(answer, "127.0.0.1")
    client = Client(URL(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"))
    async with asyncio.timeout(30), client.session() as session:
        for capture in captures:
            tasks.append(asyncio.create_task(client.stream(session, client.root, b"{}", capture)))
            while not capture.status:
                await asyncio.sleep(0.001)
        for _ in range(3):
            await write_and_wait(writers[:-1], TOKEN)
        await write_and_wait(writers, TOKEN)
        await write_and_wait(writers, DONE)
        for writer in writers:
            writer.close()
        await asyncio.gather(*tasks)
    server.close()
    return captures


def test_a_first_token_does_not_wait_for_the_end_of_a_turn():
    *others, starter = captures = uvloop.run(captures_of_a_late_starter())
    first_token = next(starter.chunks())[0]
    assert sum(list(capture.chunks())[3][0] < first_token for capture in others) <= 2
    bodies = [b"".join(data for _, data in capture.chunks()) for capture in captures]
    assert bodies == [4 * TOKEN + DONE] * len(others) + [TOKEN + DONE] and not any(one.error for one in captures)


def test_trials_leave_no_descriptors_open():
    def open_after_a_trial():
        uvloop.run(captures_of_a_late_starter())
        while gc.collect():
            pass
        return psutil.Process().num_fds()

    first, _, third = (open_after_a_trial() for _ in range(3))
    assert third <= first

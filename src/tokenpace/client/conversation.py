"""Carries a conversation on from the server's own answer."""

import asyncio
from time import perf_counter

from tokenpace.client.answers import Answer, AnswerReader
from tokenpace.client.capture import Capture
from tokenpace.client.events import events
from tokenpace.records import Conversation, Request

_SLICE_SECONDS = 0.0002


async def read_in_slices(capture: Capture, rest: float = 0) -> Answer:
    """Parse a response while others are streaming, a little at a time, so that none of their tokens is stamped late.

    It rests for so many seconds after each slice, and raises StreamError as `read_answer` does.
    """
    reader, slice_began = AnswerReader(), perf_counter()
    for event in events(capture.chunks()):
        if not reader.add(*event):
            break
        if perf_counter() - slice_began > _SLICE_SECONDS:
            await asyncio.sleep(rest)
            slice_began = perf_counter()
    return reader.answer()


def next_turn(request: Request, answer: Answer) -> Request:
    """Return the request that follows an answer: all that was said so far, and what the user says next.

    The answer goes back as it came, since a made-up one would miss the server's prefix cache.
    """
    assert request.later_turns
    turn, *later = request.later_turns
    so_far, new = Conversation.of(request.prompt), Conversation.of(turn.prompt)
    messages = [*so_far.messages, {"role": "assistant", "content": answer.reply}, *new.messages]
    # Reasoning comes first and is not sent back, so the next prompt then parts from the cached text where it began.
    is_sent_whole = answer.reply == answer.text and not answer.hidden_tokens
    shared = (answer.prompt_tokens or 0) + ((answer.generated_tokens or 0) if is_sent_whole else 0)
    return Request(Conversation(messages, so_far.tools), turn.max_tokens, None, shared, tuple(later))

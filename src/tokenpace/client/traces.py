"""Turns a captured response into a trace."""

from dataclasses import replace

from tokenpace.client.answers import Answer, read_answer
from tokenpace.client.capture import Capture
from tokenpace.client.delivery import delivery
from tokenpace.client.events import StreamError
from tokenpace.client.ticks import TokenCounter, ticks
from tokenpace.records import Trace


def to_trace(capture: Capture, count: TokenCounter | None, answer: Answer | None = None) -> tuple[Trace, str]:
    """Return the trace, with the server's own counts where it gave them, and the answer's text.

    `answer` is the capture's, if it has been parsed already.
    """
    failed = Trace(capture.sent, [], 0, 0, "failed", due=capture.due)
    if capture.error:
        return replace(failed, error=capture.error), ""
    try:
        answer = answer or read_answer(capture.chunks())
    except StreamError as error:
        return replace(failed, error=str(error)), ""
    total = answer.generated_tokens or _estimated_tokens(answer, capture.max_tokens, count)
    if answer.is_empty or not total:
        return replace(failed, error="empty answer: the server generated nothing"), ""
    arrivals = ticks(answer, total, capture.sent, count)
    held_back = delivery(answer, arrivals, capture.sent)
    if held_back == "hidden":
        arrivals = {answer.finished_at or answer.ended_at: total}
    trace = Trace(
        capture.sent,
        list(arrivals),
        answer.prompt_tokens or 0,
        total,
        "length" if answer.finish == "length" else "eos",
        None if set(arrivals.values()) == {1} else list(arrivals.values()),
        due=capture.due,
        cached_tokens=answer.cached_tokens,
        estimated=None if answer.generated_tokens and answer.prompt_tokens else True,
        delivery=held_back,
    )
    return trace, answer.text


def _estimated_tokens(answer: Answer, max_tokens: int, count: TokenCounter | None) -> int:
    """Estimate the length of an answer that came with no usage."""
    if not answer.times:
        return max_tokens
    if count:
        return count(answer.text)  # Its chunks, counted one by one, would come to more tokens.
    return max(len(answer.times), len(answer.text.split()))

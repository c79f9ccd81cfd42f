"""From a capture to a trace."""

from collections.abc import Callable
from dataclasses import replace

from tokenpace.client.answers import read_answer
from tokenpace.client.capture import Capture
from tokenpace.client.events import StreamError
from tokenpace.client.ticks import ticks
from tokenpace.records import Trace


def to_trace(capture: Capture, count: Callable[[str], int] | None) -> tuple[Trace, str]:
    """The trace, with the server's own counts where it gave them, and the answer's text."""
    failed = Trace(capture.sent, [], 0, 0, "failed", due=capture.due)
    if capture.error:
        return replace(failed, error=capture.error), ""
    try:
        answer = read_answer(capture.chunks())
        text = "".join(answer.texts)
        # The whole text at once: its pieces, one by one, would come to more tokens.
        total = answer.generated_tokens or (
            count(text.encode(errors="replace").decode()) if count else len(answer.times)
        )
        arrivals = ticks(answer, total, count)
    except StreamError as error:
        return replace(failed, error=str(error)), ""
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
    )
    return trace, text

"""Recognises an answer whose arrival says nothing of when its tokens were generated."""

from math import ceil

from tokenpace.client.answers import Answer
from tokenpace.records.trace import Delivery

_BURST_SHARE = 0.9  # The last few chunks of a burst may straggle.
_BURST_GAP = 0.00025  # Seconds between chunks: 4,000 a second is faster than models decode one stream.
# A slower burst is recognised by how brief it is beside the wait for it.
_SLOW_BURST_GAP = 0.001
_SLOW_BURST_SHARE_OF_WAIT = 0.02


def delivery(answer: Answer, arrivals: dict[float, int], sent: float) -> Delivery | None:
    """Return how the answer was held back, or None if it was streamed as it was generated."""
    total = sum(arrivals.values())
    if not answer.times:
        # A lone EOS has no text either, and some servers send an empty chunk for each token that has none.
        are_tokens_timed = not answer.hidden_tokens and total <= 2 * len(answer.blanks) + 1
        return None if are_tokens_timed else "hidden"
    eos = 0 if answer.finish == "length" else 1
    text_tokens = max(total - answer.hidden_tokens - eos, len(answer.text.split()))
    after_the_text = sum(tokens for time, tokens in arrivals.items() if time > answer.times[-1])
    after_the_text = min(after_the_text, total - len(answer.times))  # Each chunk of text held a token.
    if text_tokens < 2 or after_the_text > max(eos, (1 - _BURST_SHARE) * text_tokens):
        return None
    return "buffered" if _is_one_burst(answer.times, sent) else None


def _is_one_burst(times: list[float], sent: float) -> bool:
    gaps = ceil(_BURST_SHARE * len(times)) - 1
    seconds = times[gaps] - times[0]
    is_brief = seconds <= _SLOW_BURST_SHARE_OF_WAIT * (times[0] - sent)
    return seconds <= gaps * (_SLOW_BURST_GAP if is_brief else _BURST_GAP)

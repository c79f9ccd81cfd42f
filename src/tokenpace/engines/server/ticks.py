"""From an answer's events to ticks. The server says how many tokens came in all, and not how many when."""

from collections.abc import Callable
from itertools import accumulate, pairwise

from tokenpace.engines.server.answers import Answer
from tokenpace.engines.server.events import StreamError

# Up to this many tokens an event, the surplus is tokens with no text (EOS, or part of a character).
_ONE_EACH = 1.25


def ticks(answer: Answer, total: int, count: Callable[[str], int] | None) -> dict[float, int]:
    """Tokens by arrival time, adding up to `total`. Only the first tick's share bears on any figure."""
    times, texts = list(answer.times), answer.texts
    unseen = min(answer.unseen_tokens, max(0, total - len(times)))  # made before anything was sent
    visible = total - unseen
    one_each = len(times) <= visible <= _ONE_EACH * len(times) + 1
    weights = [1] * len(times) if one_each else [len(text) for text in texts]
    if answer.finished_at is not None and (not times or (one_each and visible > len(times))):
        # EOS takes a step like any token. Counting it with no tick would put N tokens in N-1 intervals.
        times.append(answer.finished_at)
        weights.append(1)
    if not (times and total):
        raise StreamError("empty answer: the server generated nothing")

    if len(times) == 1:
        return {times[0]: total}
    first = 1 if one_each else count(texts[0]) if count else round(visible * weights[0] / sum(weights))
    first = max(1, min(first, visible - 1))
    whole, left = sum(weights[1:]), visible - first
    shares = [round(left * reached / whole) for reached in accumulate(weights[1:], initial=0)]
    merged = {times[0]: first + unseen}
    for time, (before, after) in zip(times[1:], pairwise(shares), strict=True):
        merged[time] = merged.get(time, 0) + after - before  # events that were read together are one tick
    return merged

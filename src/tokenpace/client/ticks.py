"""From an answer's events to ticks. The server says how many tokens came in all, and not how many when."""

from collections.abc import Callable
from itertools import accumulate, pairwise

from tokenpace.client.answers import Answer
from tokenpace.client.events import StreamError

# Up to this many tokens an event, the surplus is tokens with no text (EOS, or part of a character).
_ONE_EACH = 1.25


def ticks(answer: Answer, total: int, count: Callable[[str], int] | None) -> dict[float, int]:
    """Tokens by arrival time, adding up to `total`. Only the first tick's share bears on any figure."""
    times = answer.times or answer.blanks
    unseen = min(answer.unseen_tokens, max(0, total - len(times)))  # made before any text was sent
    if answer.times and total - unseen - len(times) >= max(2, len(answer.blanks)):
        # Only a surplus of tokens shows that empty chunks were tokens, and not filler.
        unseen += sum(time < times[0] for time in answer.blanks)
        times = sorted([*times, *(time for time in answer.blanks if time >= times[0])])
    visible = total - unseen
    one_each = len(times) <= visible <= _ONE_EACH * len(times) + 1
    by_text = not one_each and len(times) == len(answer.texts)
    weights = [float(len(text)) for text in answer.texts] if by_text else [1.0] * len(times)
    if answer.finished_at is not None and visible > len(times) and (steps := _steps_to_finish(answer, times, one_each)):
        times, weights = (
            [*times, answer.finished_at],
            [*weights, steps * (sum(weights) / len(weights) if weights else 1)],
        )
    if not (times and total):
        raise StreamError("empty answer: the server generated nothing")
    if len(times) == 1:
        return {times[0]: total}

    first = count(answer.texts[0]) if count and by_text else round(visible * weights[0] / sum(weights))
    first = 1 if one_each else max(1, min(first, visible - 1))
    whole, left = sum(weights[1:]), visible - first
    shares = [round(left * reached / whole) for reached in accumulate(weights[1:], initial=0)]
    merged = {times[0]: first + unseen}
    for time, (before, after) in zip(times[1:], pairwise(shares), strict=True):
        merged[time] = merged.get(time, 0) + after - before  # events that were read together are one tick
    return merged


def _steps_to_finish(answer: Answer, times: list[float], one_each: bool) -> float:
    """How many events' worth of tokens came after the last text, by the time of the finish.

    Tokens with no text take a step each. Counting them with no time would inflate the speed.
    """
    assert answer.finished_at is not None
    gap = (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else 0
    steps = (answer.finished_at - times[-1]) / gap if gap else 0
    if steps > 0.5:
        return steps
    return not times or (one_each and answer.finish != "length")  # EOS

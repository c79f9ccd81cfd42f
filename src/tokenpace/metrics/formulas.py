"""Each metric's one definition, as a function of a trial's records."""

from collections.abc import Callable, Iterable, Sequence
from math import inf

import numpy as np
from numpy.typing import NDArray

from tokenpace.records import Trace, Trial

Floats = NDArray[np.float64]


def completed(trial: Trial) -> list[Trace]:
    """Return the requests that did not fail. A failed request is outside every figure."""
    return [trace for trace in trial.traces if trace.end != "failed" and trace.ticks]


def finished(trial: Trial) -> list[Trace]:
    """Return the requests that completed or failed, which is all of them unless the trial was cut short."""
    return [trace for trace in trial.traces if trace.end != "unfinished"] if trial.partial else trial.traces


def arrivals(trial: Trial) -> list[Trace]:
    """Return the requests that a rate counts: of a conversation, only the first."""
    return [trace for trace in trial.traces if trace.turn in (None, 1)]


def _streamed(trial: Trial) -> list[Trace]:
    """Return the completed requests whose ticks show where prefill ended and how decoding went."""
    return [trace for trace in completed(trial) if not trace.delivery]


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """Return the time during which at least one span was open."""
    total, reached = 0.0, -inf
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def prefill_seconds(traces: Iterable[Trace]) -> float:
    """Return the time during which at least one request was waiting for its first tick."""
    return covered((trace.start, trace.ticks[0]) for trace in traces)


def decode_seconds(traces: Iterable[Trace]) -> float:
    """Return the time during which at least one request was between its first and last ticks."""
    return covered((trace.ticks[0], trace.ticks[-1]) for trace in traces)


def _rate(amount: float, seconds: float | None) -> float | None:
    return amount / seconds if amount and seconds else None


def prefill_tps(trial: Trial) -> float | None:
    """Return prompt tokens per second of prefill."""
    traces = _streamed(trial)
    return _rate(sum(t.prompt_tokens for t in traces), prefill_seconds(traces))


def decode_tps(trial: Trial) -> float | None:
    """Return generated tokens per second of decoding. The first tick's tokens belong to prefill."""
    traces = _streamed(trial)
    return _rate(sum(t.decoded_tokens for t in traces), decode_seconds(traces))


def total_s(trial: Trial) -> float | None:
    """Return the seconds from the first request's start to the last tick."""
    traces = completed(trial)
    if not traces:
        return None
    # N arrivals span only N-1 gaps, which would show a fast server doing more than it was offered.
    offered = len(arrivals(trial)) / trial.case.rate if trial.case.rate else 0
    return max(offered, max(t.ticks[-1] for t in traces) - min(t.start for t in trial.traces))


def per_second(amount: Callable[[Trace], float]) -> Callable[[Trial], float | None]:
    """Return the metric that sums an amount over the requests, and divides it by the trial's time."""
    return lambda trial: _rate(sum(map(amount, completed(trial))), total_s(trial))


def wasted_share(trial: Trial) -> float | None:
    """Return the share of a static batch's token slots spent on padding and on finished sequences."""
    traces = completed(trial)
    if not traces or any(t.wasted_slots is None for t in traces):
        return None
    wasted = sum(t.wasted_slots or 0 for t in traces)
    return wasted / (wasted + sum(t.prompt_tokens + t.generated_tokens for t in traces))


def tokens_per_step(trial: Trial) -> float | None:
    """Return the tokens that a speculating request gains from each step of decoding.

    The first step is left out, as it is from decode speed: some engines draft in it, and some do not.
    """
    traces = completed(trial)
    if any(t.accepted_tokens is None for t in traces):
        return None
    steps = sum(t.generated_tokens - (t.accepted_tokens or 0) - 1 for t in traces)
    return _rate(sum(t.generated_tokens - (t.accepted_in_prefill or 0) - 1 for t in traces), steps)


def acceptance_rate(trial: Trial) -> float | None:
    """Return the share of drafted tokens that were accepted, and so each saved a step."""
    traces = completed(trial)
    drafted = sum(t.drafted_tokens or 0 for t in traces)
    if not drafted or any(t.accepted_tokens is None for t in traces):
        return None
    return sum(t.accepted_tokens or 0 for t in traces) / drafted


def cache_hit_share(traces: Iterable[Trace]) -> float | None:
    """Return the share of prompt tokens that the server took from its cache, or None if it never told.

    Some servers leave the count out where it is zero, so once one request has it, all count.
    """
    traces = list(traces)
    if all(trace.cached_tokens is None for trace in traces):
        return None
    cached = sum(trace.cached_tokens or 0 for trace in traces)
    return cached / max(1, cached, sum(trace.prompt_tokens for trace in traces))


def ttft(trace: Trace) -> Sequence[float]:
    """Return the time to first token: one sample, or none if no text came."""
    return [] if trace.delivery == "hidden" else [trace.ticks[0] - trace.start]


def tpot(trace: Trace) -> Sequence[float]:
    """Return the time per output token after the first tick: one sample, or none if it cannot be measured."""
    seconds = trace.ticks[-1] - trace.ticks[0]
    return [seconds / trace.decoded_tokens] if seconds and trace.decoded_tokens and not trace.delivery else []


def itl(trace: Trace) -> Floats:
    """Return the inter-token latencies: the gaps between ticks."""
    return np.empty(0) if trace.delivery else np.diff(trace.ticks)


def latency(trace: Trace) -> Sequence[float]:
    """Return the time from the request's start to its last tick, as one sample."""
    return [trace.ticks[-1] - trace.start]

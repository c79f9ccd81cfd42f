"""How much of a batch is distinct. Copies of one sequence pick the same experts, so they add none to be read."""

from collections.abc import Hashable, Sequence

from tokenpace.records import MARK_WIDTH, Trace


def distinct_prompt_share(traces: Sequence[Trace], batch_size: int) -> float:
    """The share of prompt tokens that are not in a copy of another prompt of the same batch."""
    lengths = {_prompt_key(trace, index, batch_size): trace.prompt_tokens for index, trace in enumerate(traces)}
    return sum(lengths.values()) / (sum(trace.prompt_tokens for trace in traces) or 1)


def distinct_step_share(traces: Sequence[Trace], batch_size: int) -> float:
    """The share of decoded tokens that are not a copy of another in the same step.

    Copies of a prompt count as one until sampling parts them. Each mark covers all that came before it, so this
    also tells apart two prompts whose own 16-bit marks happen to be equal.
    """
    keys = [_prompt_key(trace, index, batch_size) for index, trace in enumerate(traces)]
    distinct = total = 0
    for step in range(1, max(trace.generated_tokens for trace in traces)):
        running = [(key, _mark(t, step)) for key, t in zip(keys, traces, strict=True) if step < t.generated_tokens]
        distinct, total = distinct + len(set(running)), total + len(running)
    return distinct / total if total else 1.0


def _prompt_key(trace: Trace, index: int, batch_size: int) -> Hashable:
    """What copies of a prompt in one batch have in common. A request with no fingerprint is taken as distinct."""
    return (index // batch_size, trace.prompt_tokens, _mark(trace, 0)) if trace.fingerprint else index


def _mark(trace: Trace, tokens: int) -> str:
    """The mark of the prompt and this many tokens of output, or "" where the engine did not give them."""
    return (trace.fingerprint or "")[tokens * MARK_WIDTH : (tokens + 1) * MARK_WIDTH]

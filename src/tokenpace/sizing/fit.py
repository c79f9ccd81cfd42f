"""A model's memory need and speed ceiling, from its config alone."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any, cast

from tokenpace import environment
from tokenpace.errors import InputError, MeasureError
from tokenpace.hardware.limits import limits_of
from tokenpace.plan.options import FitOptions
from tokenpace.records import Case, ModelOutline, SequenceMemory, fits_context
from tokenpace.summary import costs, footprint
from tokenpace.worker.handle import call_in_worker

_SEARCH_LIMIT = 1 << 32  # the largest batch or context that is tried
_FIELDS_THAT_NEED_THE_CACHE = (
    "kv_bytes_per_token",
    "state_bytes_per_sequence",
    "peak_memory_bytes",
    "memory",
    "max_batch_size",
    "max_context",
    "decode_ceiling_tps",
)


def fit(model: str, options: FitOptions) -> dict[str, Any]:
    """Say whether a model fits in memory at these sizes, in the form that `--json` prints."""
    settings = {"model": model} | options.model_dump(include={"dtype", "device", "revision", "trust_remote_code"})
    try:
        outline: ModelOutline = call_in_worker({}, "tokenpace.engines.transformers.outline", "outline", settings)
    except MeasureError as error:
        raise InputError(f"cannot read {model}: {error}") from None
    room = options.memory or outline.free_bytes or environment.available_memory()
    answer = {
        "format": 1,
        "model": model,
        "dtype": outline.dtype,
        "device": outline.device,
        "case": Case(options.prompt_tokens, options.generation_tokens, options.batch_size).sizes(),
        "memory_bytes": room,
        "context_tokens": outline.context_tokens,
        "weights_bytes": outline.weights_bytes,
    }
    if isinstance(outline.sequence, str):
        cannot_fit = outline.weights_bytes > room or _is_too_long(outline, options)
        answer |= {"fits": False if cannot_fit else None} | dict.fromkeys(_FIELDS_THAT_NEED_THE_CACHE)
        note: str | None = f"Only the weights are known, as {outline.sequence}."
    else:
        ceiling, note = _decode_ceiling(outline, options)
        answer |= _memory(outline, outline.sequence, options, room) | {"decode_ceiling_tps": ceiling}
    return answer | {"notes": [*outline.notes, note] if note else outline.notes}


def _is_too_long(outline: ModelOutline, options: FitOptions) -> bool:
    return not fits_context(options.prompt_tokens, options.generation_tokens, outline.context_tokens or _SEARCH_LIMIT)


def _memory(outline: ModelOutline, sequence: SequenceMemory, options: FitOptions, room: int) -> dict[str, Any]:
    """The expected peak and its parts, and the largest batch and context that fit in `room` bytes."""
    prompt, generation, batch = options.prompt_tokens, options.generation_tokens, options.batch_size

    def peak(prompt: int, generation: int, batch: int) -> int:
        return sum(cast(dict[str, int], footprint.expected(outline, sequence, prompt, generation, batch)).values())

    def largest(limit: int, need: Callable[[int], int]) -> int:
        return bisect_right(range(1, limit + 1), room, key=need)

    context = outline.context_tokens or _SEARCH_LIMIT
    is_too_long = _is_too_long(outline, options)
    return {
        "fits": peak(prompt, generation, batch) <= room and not is_too_long,
        "kv_bytes_per_token": round(sequence.token_bytes),
        "state_bytes_per_sequence": sequence.state_bytes,
        "peak_memory_bytes": peak(prompt, generation, batch),
        "memory": footprint.expected(outline, sequence, prompt, generation, batch),
        "max_batch_size": 0 if is_too_long else largest(_SEARCH_LIMIT, lambda size: peak(prompt, generation, size)),
        "max_context": largest(context, lambda tokens: peak(tokens, 1, batch)),
    }


def _decode_ceiling(outline: ModelOutline, options: FitOptions) -> tuple[float | None, str | None]:
    """The fastest that this device could decode, and a note on why that is missing or in doubt."""
    shape = outline.shape
    if isinstance(shape, str):
        return None, f"The cache is as transformers builds it, and the rest is rough. No ceiling is given, as {shape}."
    try:
        limits = limits_of(outline.device, {})
    except (InputError, MeasureError) as error:
        return None, f"No ceiling is given: the device's limits could not be measured ({error})."
    # One sequence, with its share of the batch's steps, has the batch's rate.
    span = (options.prompt_tokens, options.prompt_tokens + max(1, options.generation_tokens - 1))
    cost = costs.decode(shape, [span], options.batch_size)
    doubt = "The machine was busy while its limits were measured, so the ceiling may be low."
    return cost.tokens / max(cost.least_seconds(limits, outline.dtype)), doubt if limits.disturbed else None

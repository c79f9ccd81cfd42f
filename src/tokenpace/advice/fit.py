"""`tokenpace fit`: a model's memory need and speed ceiling, from its config alone."""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from tokenpace import environment
from tokenpace.analysis import costs, footprint
from tokenpace.errors import InputError, MeasureError
from tokenpace.machine.limits import limits_of
from tokenpace.plan.options import FitOptions
from tokenpace.records import Case, Outline, Shape
from tokenpace.worker.handle import call_in_worker

_SEARCHED = 1 << 32
_NEED_A_SHAPE = (
    "kv_bytes_per_token",
    "peak_memory_bytes",
    "memory",
    "max_batch_size",
    "max_context",
    "decode_ceiling_tps",
)


def fit(model: str, options: FitOptions) -> dict[str, Any]:
    settings = {"model": model} | options.model_dump(include={"dtype", "device", "revision", "trust_remote_code"})
    try:
        outline: Outline = call_in_worker({}, "tokenpace.engines.transformers.outline", "outline", settings)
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
        "notes": ["The checkpoint is quantized, so the size of its weights is an estimate."] * outline.is_estimate,
    }
    if isinstance(outline.shape, str):
        answer["notes"].append(f"Only the weights are known, as {outline.shape}.")  # type: ignore[attr-defined]
        return answer | {"fits": False if outline.weights_bytes > room else None} | dict.fromkeys(_NEED_A_SHAPE)
    return answer | _memory(outline, outline.shape, options, room) | _speed(outline, outline.shape, options)


def _memory(outline: Outline, shape: Shape, options: FitOptions, room: int) -> dict[str, Any]:
    prompt, generation, batch = options.prompt_tokens, options.generation_tokens, options.batch_size

    def peak(prompt: int, generation: int, batch: int) -> int:
        return sum(cast(dict[str, int], footprint.expected(outline, shape, prompt, generation, batch)).values())

    def largest(limit: int, need: Callable[[int], int]) -> int:
        return bisect_right(range(1, limit + 1), room, key=need)

    context = outline.context_tokens or _SEARCHED
    is_too_long = prompt + generation - 1 > context
    return {
        "fits": peak(prompt, generation, batch) <= room and not is_too_long,
        "kv_bytes_per_token": round(costs.kv_cache_bytes(shape, 1)),
        "peak_memory_bytes": peak(prompt, generation, batch),
        "memory": footprint.expected(outline, shape, prompt, generation, batch),
        "max_batch_size": 0 if is_too_long else largest(_SEARCHED, lambda size: peak(prompt, generation, size)),
        "max_context": largest(context, lambda tokens: peak(tokens, 1, batch)),
    }


def _speed(outline: Outline, shape: Shape, options: FitOptions) -> dict[str, Any]:
    """Null for a model that the CPU's cache would hold, and where the limits cannot be measured."""
    ceiling, prompt = None, options.prompt_tokens
    if not shape.is_cached(outline.device, {"cpu_cache_bytes": environment.cpu_cache_bytes()}):
        # One sequence's tokens with the whole batch's steps come to the same rate, and spare a long list.
        one = costs.decode(shape, [(prompt, prompt + max(1, options.generation_tokens - 1))], options.batch_size)
        with suppress(InputError, MeasureError):
            ceiling = one.tokens / max(one.least_seconds(limits_of(outline.device, {}), outline.dtype))
    return {"decode_ceiling_tps": ceiling}

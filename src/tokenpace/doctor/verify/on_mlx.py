"""What the self-test does with MLX and mlx-lm directly. It runs in a worker."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any

import mlx.core as mx

from tokenpace import environment
from tokenpace.errors import InputError


def choose(device: str) -> tuple[str, int]:
    """Return the name of the device that was asked for, and its free memory in bytes."""
    present = [name for name in ("cpu", "gpu") if mx.is_available(getattr(mx, name))]
    if device != "auto":
        if device not in present:
            raise InputError(f"no device {device!r} here: MLX sees {', '.join(present)}")
        mx.set_default_device(getattr(mx, device))
    return "gpu" if mx.default_device().type == mx.gpu else "cpu", environment.available_memory()


def build(config: dict[str, Any], device: str) -> Any:
    """Build the model with random weights."""
    from mlx_lm.models import llama  # mlx-lm makes its stream as it is imported, so the device is chosen before.

    model = llama.Model(llama.ModelArgs.from_dict(config))
    mx.eval(model.parameters())
    return model


def decode_seconds(model: Any, prompt_tokens: int, generation_tokens: int) -> float:
    """Return the time from the first token to the last in a bare loop over `generate_step`."""
    from mlx_lm.generate import generate_step, generation_stream

    times = [perf_counter() for _ in generate_step(mx.arange(prompt_tokens), model, max_tokens=generation_tokens)]
    mx.synchronize(generation_stream)
    return times[-1] - times[0]


def wrap_forward(model: Any, around: Callable[[int], AbstractContextManager[None]]) -> None:
    """Run each pass of the model inside `around(tokens)`, which is entered once the last token has been computed."""
    forward = type(model).__call__

    def wrapped(self: Any, tokens: Any, *arguments: Any, **options: Any) -> Any:
        mx.eval(tokens)
        with around(tokens.shape[1]):
            return forward(self, tokens, *arguments, **options)

    type(model).__call__ = wrapped  # MLX's modules have no hooks.


def allocate(model: Any, size: int) -> Any:
    """Return a buffer of so many bytes, written to, on the model's device."""
    mx.eval(buffer := mx.arange(size // 4, dtype=mx.int32))
    return buffer

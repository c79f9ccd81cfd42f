"""What the self-test does with torch and transformers directly. It runs in a worker."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from time import perf_counter
from typing import Any

import torch
import transformers

from tokenpace import environment
from tokenpace.engines.transformers import devices
from tokenpace.errors import InputError


def choose(device: str) -> tuple[str, int]:
    """Return the name of the device that was asked for, and its free memory in bytes."""
    if (device := devices.choose(device)) == devices.ALL_GPUS:
        raise InputError("--verify checks one device at a time: name one, such as cuda:0")
    return device, torch.cuda.mem_get_info(device)[0] if device.startswith("cuda") else environment.available_memory()


def build(config: dict[str, Any], device: str) -> Any:
    """Build the model with random weights."""
    with torch.device(device):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(config)).eval()


def decode_seconds(model: Any, prompt_tokens: int, generation_tokens: int) -> float:
    """Return the time from the first token to the last in a bare call of `generate`."""
    first: list[float] = []

    def stamp_the_first(*_: Any, **__: Any) -> bool:
        if not first:
            first.append(_when_finished(model))
        return False

    prompt = torch.arange(prompt_tokens, device=model.device)[None]
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": generation_tokens, "eos_token_id": None}
    model.generate(prompt, stopping_criteria=[stamp_the_first], **options)
    return _when_finished(model) - first[0]


def wrap_forward(model: Any, around: Callable[[int], AbstractContextManager[None]]) -> None:
    """Run each pass of the model inside `around(tokens)`, which is entered once the device is idle."""
    forward = model.forward

    @wraps(forward)  # `generate` reads the signature.
    def wrapped(**arguments: Any) -> Any:
        _when_finished(model)
        with around(arguments["input_ids"].shape[1]):
            return forward(**arguments)

    model.forward = wrapped


def allocate(model: Any, size: int) -> Any:
    """Return a buffer of so many bytes, written to, on the model's device."""
    return torch.ones(size // 4, dtype=torch.float32, device=model.device)


def _when_finished(model: Any) -> float:
    """Wait for the device to finish what is queued, and return the time."""
    devices.synchronize([model.device])
    return perf_counter()

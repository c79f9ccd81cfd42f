"""Checks of a model that the user's own code has made or changed."""

from typing import Any

import torch

from tokenpace.engines.transformers.adapter import without_wrapper
from tokenpace.errors import InputError


def generating_model(model: Any, source: str) -> Any:
    """Return the transformers model to call `generate` on, or say why that would not measure what `source` gave."""
    if isinstance(model, torch.nn.Module) and "_orig_mod" in model._modules:
        raise InputError(
            f"{source} is `torch.compile(model)`, whose `generate` runs the model uncompiled. "
            "Write `model.forward = torch.compile(model.forward)` instead."
        )
    model = without_wrapper(model)
    if not (isinstance(model, torch.nn.Module) and hasattr(model, "generate") and hasattr(model, "generation_config")):
        raise InputError(f"{source} is a {type(model).__name__}, and not a transformers model that can generate")
    if model.config.is_encoder_decoder:
        raise InputError(f"{source} is an encoder-decoder model; tokenpace measures decoder-only models")
    return model

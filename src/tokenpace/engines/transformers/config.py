"""From settings to a model's config, its class, and a skeleton of it with no weights."""

from copy import deepcopy
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from tokenpace.engines import family
from tokenpace.errors import InputError
from tokenpace.records import Settings


def source_options(settings: Settings) -> dict[str, Any]:
    return {"revision": settings.get("revision"), "trust_remote_code": settings.get("trust_remote_code", False)}


def load_config(settings: Settings) -> tuple[Any, dict[str, Any]]:
    """The config with `load.*` applied, and the `load.*` options that are not the config's."""
    name, options = settings["model"], family(settings, "load.")
    for key in options.keys() & {"dtype", "torch_dtype", "revision", "trust_remote_code"}:
        raise InputError(f"use the setting {key.removeprefix('torch_')} in place of load.{key}")
    config = AutoConfig.from_pretrained(name, token=options.get("token"), **source_options(settings))
    for key in [key for key in options if key != "quantization_config" and hasattr(config, key)]:
        setattr(config, key, options.pop(key))
    if config.is_encoder_decoder:
        raise InputError(f"{name} is an encoder-decoder model; tokenpace measures decoder-only models")
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_encoder or (type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not hasattr(config, "auto_map")):
        raise InputError(f"{name} ({config.model_type}) is not a model that generates text")
    return config, options


def dtype_of(settings: Settings, config: Any) -> Any:
    asked = settings.get("dtype", "auto")
    if asked == "auto" and settings.get("quantization") == "int4":
        return torch.bfloat16  # the only one that its kernel takes
    return getattr(config, "dtype", None) if asked == "auto" else getattr(torch, asked)


def skeleton(settings: Settings, config: Any) -> Any:
    with torch.device("meta"):
        return from_config(settings, deepcopy(config), {})


def from_config(settings: Settings, config: Any, options: dict[str, Any]) -> Any:
    return model_class(config).from_config(
        config,
        dtype=dtype_of(settings, config) or torch.float32,
        trust_remote_code=settings.get("trust_remote_code", False),
        **options,
    )


def import_architecture(config: Any) -> None:
    """transformers imports a model's code on first use, which would be timed as loading its weights."""
    MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)


def model_class(config: Any) -> Any:
    """The auto class that builds this model for generating text."""
    return AutoModelForCausalLM

"""The dtype to use when neither a setting nor the weights themselves give one."""

from collections.abc import Mapping
from typing import Any


def named_dtype(config: Mapping[str, Any]) -> str | None:
    """Return the dtype that a Hugging Face config names. A wrapper may name it only for the text model inside."""
    parts = (config, config.get("text_config") or {})
    return next((str(part[key]) for part in parts for key in ("dtype", "torch_dtype") if part.get(key)), None)


def assumed_dtype(config: Mapping[str, Any]) -> str:
    """Return the named dtype, or else the one that the checkpoint most likely has.

    Configs that name none are mostly from the days of float32. gpt-oss and quantized checkpoints are newer.
    """
    is_recent = config.get("model_type") == "gpt_oss" or config.get("quantization_config")
    return named_dtype(config) or ("bfloat16" if is_recent else "float32")

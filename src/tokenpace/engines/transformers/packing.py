"""The size of a quantized checkpoint's weights, estimated from its config."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from tokenpace.engines.shape import Tensor
from tokenpace.engines.transformers.quantization import COMPRESSED_TENSORS, checkpoint_method, is_unpacked_here
from tokenpace.errors import InputError

_LAYERS = r"attn|attention|mixer|mlp|feed_forward|moe|_proj\."
_VISION = r"vision|visual"


def as_loaded(tensors: list[Tensor], config: Any) -> tuple[list[Tensor], str | None]:
    """Return the tensors with the sizes that they have once loaded, and a note on any quantization."""
    method, is_for_mlx = checkpoint_method(config), bool(getattr(config, "quantization", None))
    if not (method or is_for_mlx):
        return tensors, None
    bits_of = _bits_by_name(config)
    packed = [_packed(tensor, bits_of(tensor.name)) for tensor in tensors]
    if method == COMPRESSED_TENSORS:
        return tensors, (
            f"transformers unpacks these {method} weights at the first step. "
            f"Kept packed, as by vLLM, they are about {_size(packed)}."
        )
    if is_unpacked_here(config):
        return tensors, (
            f"transformers unpacks these {method} weights here, for lack of their kernels or of a recent GPU. "
            f"Kept packed, they are {_size(packed)}."
        )
    note = "The checkpoint is quantized, so the size of its weights is an estimate."
    if is_for_mlx:
        note += " It is for MLX, whose working memory may differ."
    return packed, note


def _size(tensors: list[Tensor]) -> str:
    return f"{sum(tensor.stored_bytes for tensor in tensors) / 2**30:.1f} GiB"


def _packed(tensor: Tensor, bits: float | None) -> Tensor:
    return replace(tensor, stored_bytes=round(tensor.parameters * bits / 8)) if bits and tensor.parameters else tensor


def _bits_by_name(config: Any) -> Callable[[str], float | None]:
    """Return a function from a matrix's name to its bits per weight, scales included, or to None if unpacked."""
    if mlx := getattr(config, "quantization", None):
        scale_bits = 32 if mlx.get("mode", "affine") == "affine" else 8
        return lambda _: mlx["bits"] + scale_bits / mlx["group_size"]
    method, stored = checkpoint_method(config), config.quantization_config
    match method:
        case "compressed-tensors":
            return lambda name: _compressed_bits(stored, name)
        case "mxfp4":
            return lambda name: 4.25 if ".experts." in name else None
        case "fp8":
            bits = 8.0
        case "bitsandbytes":
            bits = 4.5 if stored.get("load_in_4bit") else 8
        case "awq" | "gptq":
            group = stored.get("group_size", 128)
            bits = stored["bits"] + ((16 + stored["bits"]) / group if group > 0 else 0)
        case _:
            raise InputError(f"the size of {method} weights cannot be told from a config: name the unquantized model")
    # Vision towers are mostly left as they are, and to take them so errs towards more memory.
    return lambda name: bits if re.search(_LAYERS, name) and not re.search(_VISION, name) else None


def _compressed_bits(stored: dict[str, Any], name: str) -> float | None:
    """Return a matrix's bits per weight under the first compressed-tensors group that targets it, if any does."""
    module = name.removesuffix(".weight")
    if _is_targeted(module, stored.get("ignore") or ()):
        return None
    for group in (stored.get("config_groups") or {}).values():
        weights = group.get("weights") if isinstance(group, dict) else None
        if weights and _is_targeted(module, group.get("targets") or ()):
            bits: int = weights["num_bits"]
            scale_bits = 8 if (weights.get("type"), bits) == ("float", 4) else 16
            zero_point_bits = 0 if weights.get("symmetric", True) else bits
            size = weights.get("group_size") or 0
            return bits + ((scale_bits + zero_point_bits) / size if size > 0 else 0)
    return None


def _is_targeted(module: str, targets: Iterable[str]) -> bool:
    """Return whether a module matches compressed-tensors' targets: names, `re:` patterns, or the class Linear."""
    is_linear = bool(re.search(f"{_LAYERS}|lm_head", module))
    return any(
        re.match(target[3:], module)
        if target.startswith("re:")
        else target == module or (target == "Linear" and is_linear)
        for target in targets
    )

"""What a model's config says of its size. It runs in a worker, and reads no weights."""

import re
from dataclasses import replace
from typing import Any

import psutil
import torch

from tokenpace.engines import hub
from tokenpace.engines.shape import Tensor
from tokenpace.engines.transformers import devices, quantization
from tokenpace.engines.transformers.config import load_config, skeleton
from tokenpace.engines.transformers.shape import model_shape, tensors_of
from tokenpace.errors import InputError
from tokenpace.records import ModelOutline, Settings

_STILL_TO_COME = 60 << 20  # in a worker that runs the model: a tokenizer, and the kernels' code
_UNPACKED_WITHOUT_KERNELS = ("mxfp4", "fp8")
_LAYERS = r"attn|attention|mlp|feed_forward|moe"


def outline(settings: Settings) -> ModelOutline:
    hub.model_config(settings)
    with hub.refusals(settings["model"]):
        config = load_config(settings)[0]
        model = skeleton(settings, config)
    device = devices.choose(settings.get("device", "auto")).replace(devices.ALL_GPUS, "cuda:0")
    tensors, note = _as_loaded(tensors_of(model), config, device)
    sizes = config.get_text_config()
    return ModelOutline(
        weights_bytes=sum(tensor.stored_bytes for tensor in tensors),
        note=note,
        shape=model_shape(model, tensors),
        dtype=str(model.dtype).removeprefix("torch."),
        element_bytes=model.dtype.itemsize,
        eager_heads=getattr(sizes, "num_attention_heads", 0) if model.config._attn_implementation == "eager" else 0,
        context_tokens=getattr(sizes, "max_position_embeddings", None),
        device=device,
        free_bytes=_free_bytes(device, every_gpu=settings.get("device") == devices.ALL_GPUS),
        process_bytes=psutil.Process().memory_info().rss + _STILL_TO_COME if device == "cpu" else 0,
    )


def _free_bytes(device: str, every_gpu: bool) -> int | None:
    if device.startswith("cuda"):
        return sum(
            torch.cuda.mem_get_info(gpu)[0] for gpu in (range(torch.cuda.device_count()) if every_gpu else [device])
        )
    return int(torch.mps.recommended_max_memory()) if device == "mps" else None


def _as_loaded(tensors: list[Tensor], config: Any, device: str) -> tuple[list[Tensor], str | None]:
    if not (packing := _packing(config)):
        return tensors, None
    packed, method = [_packed(tensor, *packing) for tensor in tensors], quantization.checkpoint_method(config)
    small, large = (f"{sum(tensor.stored_bytes for tensor in some) / 2**30:.1f} GiB" for some in (packed, tensors))
    if method in _UNPACKED_WITHOUT_KERNELS and not device.startswith("cuda"):
        return tensors, f"On {device}, transformers unpacks these {method} weights. Kept packed, they are {small}."
    note = "The checkpoint is quantized, so the size of its weights is an estimate."
    if method in _UNPACKED_WITHOUT_KERNELS:
        return packed, f"{note} Without Triton's kernels or a recent GPU, transformers unpacks them to {large}."
    return packed, note + " It is for MLX, whose working memory may differ." * hasattr(config, "quantization")


def _packing(config: Any) -> tuple[str, float] | None:
    """Which matrices a quantized checkpoint packs, and into how many bits a weight with its scales."""
    if mlx := getattr(config, "quantization", None):
        return "", mlx["bits"] + (32 if mlx.get("mode", "affine") == "affine" else 8) / mlx["group_size"]
    method, stored = quantization.checkpoint_method(config), getattr(config, "quantization_config", {})
    match method:
        case None:
            return None
        case "mxfp4":
            return r"\.experts\.", 4.25
        case "fp8":
            return _LAYERS, 8
        case "bitsandbytes":
            return _LAYERS, 4.5 if stored.get("load_in_4bit") else 8
        case "awq" | "gptq":
            group = stored.get("group_size", 128)
            return _LAYERS, stored["bits"] + ((16 + stored["bits"]) / group if group > 0 else 0)
    raise InputError(f"the size of {method} weights cannot be told from a config: name the unquantized model")


def _packed(tensor: Tensor, pattern: str, bits: float) -> Tensor:
    is_packed = tensor.parameters and re.search(pattern, tensor.name)
    return replace(tensor, stored_bytes=round(tensor.parameters * bits / 8)) if is_packed else tensor

"""Estimates a model's memory needs from its config. This runs in a worker, and reads no weights."""

from typing import Any

import psutil
import torch

from tokenpace.engines.downloads import model_config
from tokenpace.engines.model_files import refusals
from tokenpace.engines.transformers import devices, dry_run, packing
from tokenpace.engines.transformers.config import context_of, dtype_of, load_config, skeleton
from tokenpace.engines.transformers.shape import main_dtype, model_shape, tensors_of
from tokenpace.records import CacheLayer, ModelOutline, ModelShape, SequenceMemory, Settings

_STILL_TO_LOAD_BYTES = 60 << 20  # A worker that runs the model also holds a tokenizer and the kernels' code.
# What transformers holds at once during prefill, for each token, in widths of the model and of its feed-forward layer.
_HIDDEN_COPIES = 6
_FEED_FORWARD_COPIES = 3
_SCORE_COPIES = 3  # of eager attention's matrix
_KEPT_BY_MALLOC = 2  # On a CPU, freed activations stay resident between the caches that outlive them.


def outline(settings: Settings) -> ModelOutline:
    """Return the size of a model's weights, its memory for each sequence, and its device's free memory."""
    model_config(settings)
    with refusals(settings["model"]):
        config = load_config(settings)[0]
        model = skeleton(settings, config)
    device = devices.choose(settings.get("device", "auto")).replace(devices.ALL_GPUS, "cuda:0")
    process_bytes = psutil.Process().memory_info().rss + _STILL_TO_LOAD_BYTES if device == "cpu" else 0
    tensors, packing_note = packing.as_loaded(tensors_of(model), config)
    shape, dtype = model_shape(model, tensors), str(main_dtype(model)).removeprefix("torch.")
    notes = [packing_note] if packing_note else []
    if device == "cpu" and settings.get("device", "auto") == "auto" and (unusable := devices.unusable_gpus()):
        notes.append(f"This is for the CPU, as torch {torch.__version__} cannot use the {' or the '.join(unusable)}.")
    if not dtype_of(settings, config):
        notes.append(f"The config names no dtype, so {dtype} is assumed. If the weights differ, pass --dtype.")
    sequence = dry_run.sequence_memory(model, device) if isinstance(shape, str) else _from_shape(model, shape, device)
    return ModelOutline(
        weights_bytes=sum(tensor.stored_bytes for tensor in tensors),
        notes=notes,
        shape=shape,
        sequence=sequence,
        dtype=dtype,
        context_tokens=context_of(config),
        device=device,
        free_bytes=_free_bytes(device, every_gpu=settings.get("device") == devices.ALL_GPUS),
        process_bytes=process_bytes,
    )


def _from_shape(model: Any, shape: ModelShape, device: str) -> SequenceMemory:
    """Return a sequence's memory in an ordinary transformer, which follows from its sizes."""
    sizes, element_bytes = model.config.get_text_config(), main_dtype(model).itemsize
    feed_forward_width = shape.feed_forward_parameters / (3 * shape.hidden * len(shape.windows))
    widths = _HIDDEN_COPIES * shape.hidden + _FEED_FORWARD_COPIES * feed_forward_width
    eager_heads = getattr(sizes, "num_attention_heads", 0) if sizes._attn_implementation == "eager" else 0
    return SequenceMemory(
        layers=[CacheLayer(shape.kv_bytes, window) for window in shape.windows],
        state_bytes=0,
        working_bytes=widths * element_bytes * (_KEPT_BY_MALLOC if device == "cpu" else 1),
        score_bytes=_SCORE_COPIES * eager_heads * element_bytes,
        vocabulary=shape.head_parameters // shape.hidden,
    )


def _free_bytes(device: str, every_gpu: bool) -> int | None:
    """Return the free memory on the GPU or GPUs, or None on a CPU."""
    if device.startswith("cuda"):
        gpus = range(torch.cuda.device_count()) if every_gpu else [device]
        return sum(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)
    return int(torch.mps.recommended_max_memory()) if device == "mps" else None

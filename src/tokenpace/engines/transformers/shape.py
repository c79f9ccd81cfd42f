"""A transformers model's shape, whether it is loaded or only a skeleton."""

from typing import Any

from tokenpace.engines.shape import Tensor, dimensions, shape_of
from tokenpace.engines.transformers.packing import COMPRESSED_TENSORS
from tokenpace.engines.transformers.quantization import checkpoint_method, stored_bytes
from tokenpace.records import ModelShape


def tensors_of(model: Any) -> list[Tensor]:
    return [
        Tensor(name, weight.numel() if weight.ndim > 1 and not name.endswith("bias") else 0, stored_bytes(weight))
        for name, weight in model.named_parameters()
    ]


def model_shape(model: Any, tensors: list[Tensor]) -> ModelShape | str:
    """The shape of the text model with these tensors, or why it is unknown."""
    if getattr(model, "is_quantized", False) and checkpoint_method(model.config) == COMPRESSED_TENSORS:
        return f"{COMPRESSED_TENSORS} weights are unpacked at the first step, so what is read is unknown"
    return shape_of(dimensions(model.config.get_text_config().to_dict()), tensors, model.dtype.itemsize)

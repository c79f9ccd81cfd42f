"""Recognizes checkpoints that MLX saved. A Hub model is judged by its name, so that planning needs no network."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

from tokenpace.engines.model_files import read_json, safetensors_header

_HUB_NAME = re.compile(r"mlx-community/[^/]+|[^/]+/[^/]+[-_.]mlx([-_.]([a-z]*\d+[a-z]*|dwq))*", re.IGNORECASE)
_QUANTIZED_NAME = re.compile(r"\d-?bit|mxfp\d|nvfp\d|dwq|[-_]q\d", re.IGNORECASE)


def saved_by_mlx(model: str) -> Literal["quantized", "plain"] | None:
    """Return which kind of MLX checkpoint this is, or None if it is not one."""
    folder = Path(model)
    if not folder.is_dir():
        if not _HUB_NAME.fullmatch(model):
            return None
        return "quantized" if _QUANTIZED_NAME.search(model) else "plain"
    # Files that cannot be read are passed over here. The engine that loads them will report the fault.
    with suppress(ValueError, TypeError, KeyError):
        if "group_size" in read_json(folder / "config.json")["quantization"]:
            return "quantized"
    with suppress(OSError, ValueError, TypeError, KeyError):
        if safetensors_header(min(folder.glob("model*.safetensors")))["__metadata__"]["format"] == "mlx":
            return "plain"
    return None

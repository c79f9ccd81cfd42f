"""Recognizes checkpoints that MLX saved. A Hub model is judged by its name, so that planning needs no network."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

_HUB_NAME = re.compile(r"mlx-community/[^/]+|[^/]+/[^/]+[-_.]mlx([-_.]([a-z]*\d+[a-z]*|dwq))*", re.IGNORECASE)
_QUANTIZED_NAME = re.compile(r"\d-?bit|mxfp\d|nvfp\d|dwq|[-_]q\d", re.IGNORECASE)
_MAX_HEADER_BYTES = 1 << 24


def saved_by_mlx(model: str) -> Literal["quantized", "plain"] | None:
    """Return which kind of MLX checkpoint this is, or None if it is not one."""
    folder = Path(model)
    if not folder.is_dir():
        if not _HUB_NAME.fullmatch(model):
            return None
        return "quantized" if _QUANTIZED_NAME.search(model) else "plain"
    # Files that cannot be read are passed over here. The engine that loads them will report the fault.
    with suppress(OSError, ValueError, RecursionError, TypeError, KeyError):
        if "group_size" in json.loads((folder / "config.json").read_bytes())["quantization"]:
            return "quantized"
    with suppress(OSError, ValueError, TypeError, KeyError), min(folder.glob("model*.safetensors")).open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
        if json.loads(file.read(length))["__metadata__"]["format"] == "mlx":
            return "plain"
    return None

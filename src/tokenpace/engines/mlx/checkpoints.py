"""Telling a checkpoint that MLX saved. On the Hub only its name is looked at, so that planning needs no network."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

_HUB_NAME = re.compile(r"mlx-community/[^/]+|[^/]+/[^/]+[-_.]mlx([-_.]([a-z]*\d+[a-z]*|dwq))*", re.IGNORECASE)
_QUANTIZED_NAME = re.compile(r"\d-?bit|mxfp\d|nvfp\d|dwq|[-_]q\d", re.IGNORECASE)
_MAX_HEADER_BYTES = 1 << 24


def saved_by_mlx(model: str) -> Literal["quantized", "plain"] | None:
    folder = Path(model)
    if not folder.is_dir():
        return None if not _HUB_NAME.fullmatch(model) else "quantized" if _QUANTIZED_NAME.search(model) else "plain"
    with suppress(OSError, ValueError, RecursionError, TypeError, KeyError):  # the engine that loads it will say
        if "group_size" in json.loads((folder / "config.json").read_bytes())["quantization"]:
            return "quantized"
    with suppress(OSError, ValueError, TypeError, KeyError), min(folder.glob("model*.safetensors")).open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
        if json.loads(file.read(length))["__metadata__"]["format"] == "mlx":
            return "plain"
    return None

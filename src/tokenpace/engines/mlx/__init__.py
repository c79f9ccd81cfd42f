"""MLX through mlx-lm: Metal on a Mac, and a CPU or CUDA on Linux."""

import json
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from tokenpace.engines import Engine, Progress
from tokenpace.errors import InputError
from tokenpace.records import Settings

SETTINGS: dict[str, Any] = {
    "model": str,
    "tokenizer": str,
    "revision": str,
    "trust_remote_code": bool,
    "device": Literal["auto", "cpu", "gpu"],
    "dtype": Literal["auto", "float32", "float16", "bfloat16"],
    "quantization": Literal["none", "int8", "int6", "int5", "int4", "int3", "int2", "mxfp8", "mxfp4", "nvfp4"],
    "quantize_activations": bool,
    "kv_cache": Literal["dynamic", "quantized", "int8", "int4"],
    "prefill_step_size": int,
    "random_weights": bool,
    "ranks": int,
    "pipeline": bool,
}


def missing() -> str | None:
    return None if find_spec("mlx_lm") else "install the `mlx` extra, with `pip install '.[mlx]'` in tokenpace's folder"


def claims(model: str) -> bool:
    """A checkpoint that MLX saved. On the Hub only the name is looked at, so that planning needs no network."""
    folder = Path(model)
    if not folder.is_dir():
        return bool(re.fullmatch(r"mlx-community/[^/]+|[^/]+/([^/]*[-_.])?mlx([-_.][^/]*)?", model, re.IGNORECASE))
    with suppress(OSError, ValueError, RecursionError, TypeError, KeyError):  # the engine that loads it will say
        if "group_size" in json.loads((folder / "config.json").read_bytes())["quantization"]:
            return True
    with suppress(OSError, ValueError), min(folder.glob("model*.safetensors")).open("rb") as file:
        header = file.read(min(int.from_bytes(file.read(8), "little"), 1 << 24))
        return json.loads(header).get("__metadata__") == {"format": "mlx"}  # type: ignore[no-any-return]
    return False


def load(settings: Settings, progress: Progress) -> Engine:
    from tokenpace.engines.hub import model_config

    if remedy := missing():
        raise InputError(f"the mlx engine needs mlx-lm: {remedy}")
    model_config(settings)  # before the imports, so that a mistyped model fails in a second

    import mlx.core as mx

    if (device := settings.get("device", "auto")) != "auto":
        if not mx.is_available(getattr(mx, device)):
            raise InputError(f"no device {device!r} here: MLX sees only the CPU")
        mx.set_default_device(getattr(mx, device))  # mlx-lm makes its stream as it is imported

    from tokenpace.engines.mlx.engine import MlxEngine

    return MlxEngine(settings, progress)

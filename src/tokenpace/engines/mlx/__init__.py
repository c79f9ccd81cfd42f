"""MLX through mlx-lm: Metal on a Mac, and a CPU or CUDA on Linux."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any, Literal

from tokenpace.engines import Engine, Progress, objects, setup
from tokenpace.engines.mlx import speculation_checks
from tokenpace.engines.mlx.checkpoints import saved_by_mlx
from tokenpace.engines.speculation import SPECULATION_SETTINGS
from tokenpace.errors import InputError
from tokenpace.records import Case, Settings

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
    "setup": str | None,
    **SPECULATION_SETTINGS,
}
_FOR_OBJECTS = ("kv_cache", "prefill_step_size")


def check(settings: Settings, cases: Sequence[Case]) -> None:
    if objects.has_model_object(settings):
        objects.check_settings(settings, _FOR_OBJECTS)
    setup.check(settings)
    speculation_checks.check(settings, cases)


def borrow(model: Any) -> AbstractContextManager[None]:
    from tokenpace.engines.mlx.adopted import borrowed

    return borrowed(model)


def missing() -> str | None:
    """Say how to install mlx-lm, if it is not installed."""
    return None if find_spec("mlx_lm") else "install the `mlx` extra, with `pip install '.[mlx]'` in tokenpace's folder"


def claims(settings: Settings) -> bool:
    """Tell whether this engine should run the model when none is named.

    Only MLX reads its quantized checkpoints. transformers can read the others, and keeps them if MLX is missing or
    lacks one of the settings.
    """
    kind = saved_by_mlx(settings["model"])
    return kind == "quantized" or (kind == "plain" and not missing() and settings.keys() <= SETTINGS.keys())


def load(settings: Settings, progress: Progress) -> Engine:
    if objects.has_model_object(settings):
        from tokenpace.engines.mlx.adopted import AdoptedEngine

        return AdoptedEngine(settings, progress)

    from tokenpace.engines.downloads import model_config

    if remedy := missing():
        raise InputError(f"the mlx engine needs mlx-lm: {remedy}")
    model_config(settings)  # This comes before the imports, so that a mistyped model fails in a second.

    import mlx.core as mx

    if (device := settings.get("device", "auto")) != "auto":
        if not mx.is_available(getattr(mx, device)):
            raise InputError(f"no device {device!r} here: MLX sees only the CPU")
        mx.set_default_device(getattr(mx, device))  # mlx-lm makes its stream on this device when it is imported.

    from tokenpace.engines.mlx.engine import MlxEngine

    return MlxEngine(settings, progress)


def preload(settings: Settings) -> None:
    """Import transformers, which is most of the wait. MLX starts threads as it is imported, so each fork imports it."""
    from tokenpace.engines import downloads, text

    downloads.model_config(settings)
    text.import_tokenizers()

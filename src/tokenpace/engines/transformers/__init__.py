"""Hugging Face transformers, on CUDA, MPS or a CPU."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any, Literal

from tokenpace.engines import Engine, Progress, objects, setup
from tokenpace.engines.speculation import SPECULATION_SETTINGS
from tokenpace.engines.transformers import speculation_checks
from tokenpace.records import Case, Settings

SETTINGS: dict[str, Any] = {
    "model": str,
    "tokenizer": str,
    "revision": str,
    "trust_remote_code": bool,
    "device": str,
    "dtype": Literal["auto", "float32", "float16", "bfloat16"],
    "threads": int,
    "quantization": Literal["none", "int8", "int4", "mxfp4-dequantize"],
    "quantize_activations": bool,
    "kv_cache": Literal["dynamic", "static", "quantized"],
    "prefill_step_size": int,
    "random_weights": bool,
    "attention": str,
    "kernels": bool,
    "compile": bool,
    "batching": Literal["static", "continuous"],
    "logits": Literal["last", "all"],
    "ranks": int,
    "pipeline": bool,
    "setup": str | None,
    "adapter": str | None,
    "merge_adapter": bool,
    **SPECULATION_SETTINGS,
    "load.*": Any,
    "generate.*": Any,
}
SHARES_MEMORY = True
_FOR_OBJECTS = ("kv_cache", "prefill_step_size", "logits", "generate", "prompt_lookup", "draft_tokens")


def check(settings: Settings, cases: Sequence[Case]) -> None:
    if objects.has_model_object(settings):
        objects.check_settings(settings, _FOR_OBJECTS)
    setup.check(settings)
    speculation_checks.check(settings, cases)


def borrow(model: Any) -> AbstractContextManager[None]:
    from tokenpace.engines.transformers.adopted import borrowed

    return borrowed(model)


def load(settings: Settings, progress: Progress) -> Engine:
    if objects.has_model_object(settings):
        from tokenpace.engines.transformers.adopted import AdoptedEngine

        return AdoptedEngine(settings, progress)

    from tokenpace.engines.downloads import model_config

    model_config(settings)  # This comes before torch is imported, so that a mistyped model fails in a second.

    from tokenpace.engines.transformers.engine import TransformersEngine

    return TransformersEngine(settings, progress)


def preload(settings: Settings) -> None:
    """Import all that `load` will, the model's own architecture included."""
    from tokenpace.engines import downloads, text

    downloads.model_config(settings)
    import_module("tokenpace.engines.transformers.engine")
    text.import_tokenizers()
    if "adapter" in settings:
        import_module("peft")

    from tokenpace.engines.transformers.config import import_architecture, load_config

    import_architecture(load_config(settings)[0])

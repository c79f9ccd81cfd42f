"""Reads back from a loaded model what is really in effect, which may not be what was asked for."""

from importlib.metadata import version
from typing import Any

import torch
import transformers

from tokenpace.engines.notices import Notices
from tokenpace.engines.transformers import devices, options, quantization
from tokenpace.engines.transformers.shape import main_dtype
from tokenpace.records import Settings

_EXPERTS = "load.experts_implementation"


def settings_of(model: Any, asked: Settings, stored: str | None) -> Settings:
    """Read the settings that the loaded model really has. `stored` is the checkpoint's quantization."""
    keeps_last = options.can_trim_logits(model) and asked.get("logits") != "all"
    found: Settings = {
        "device": ",".join(map(str, devices.holding(model))).replace("meta", "offloaded"),
        "dtype": str(main_dtype(model)).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "attention": model.config.get_text_config()._attn_implementation,
        "quantization": quantization.in_effect(model, asked.get("quantization"), stored),
        "kv_cache": options.kv_cache(asked),
        "batching": asked.get("batching", "static"),
        "logits": "last" if keeps_last else "all",
        "kernels": _has_kernels(model),
        "compile": asked.get("compile", False),
    }
    if asked.get("generate.use_cache") is False:
        found |= {"kv_cache": "none", "compile": False}
    elif not model._supports_default_dynamic_cache():
        found |= {"kv_cache": "the model's own", "compile": False}
    if asked.get("quantize_activations"):
        found["quantize_activations"] = found["quantization"] == "int8"
    if experts := _experts_implementation(model):
        found[_EXPERTS] = experts
    if asked.get("generate.do_sample"):
        found["generate.top_k"] = asked.get("generate.top_k", options.TOP_K)
    # Some containers set TORCH_ALLOW_TF32_CUBLAS_OVERRIDE, which rounds the inputs of float32 products.
    if found["dtype"] == "float32" and "cuda" in found["device"] and torch.backends.cuda.matmul.allow_tf32:
        found["tf32"] = True
    return found


def warn_of_unmet(model: Any, asked: Settings, found: Settings, notices: Notices) -> None:
    """Warn of each setting that was asked for and changed nothing."""
    notices.check_in_effect(found, "dtype", "threads", "attention", "quantization", "logits", "kv_cache")
    if asked.get("merge_adapter") and "adapter" not in asked:
        notices.no_effect("merge_adapter", "needs", needed="an adapter")
    if _EXPERTS in asked and _EXPERTS not in found:
        notices.no_effect(_EXPERTS, "no_experts")
    for key, cache in (("generate.cache_config", "quantized"), ("generate.max_cache_len", "static")):
        if key in asked and found["kv_cache"] != cache:
            notices.no_effect(key, "needs", needed=f"kv_cache={cache}")
    if found["batching"] == "continuous" and found["device"].startswith("mps") and torch.__version__ < "2.14":
        notices.add("slow_path.continuous_on_mps")
    if asked.get("kernels") and not found["kernels"]:
        cause = "no_kernels" if model.use_kernels else "kernels_forbidden"
        notices.no_effect("kernels", cause, device=found["device"])
    if found["quantization"] == quantization.DEQUANTIZE and "quantization" not in asked:
        notices.add("no_effect.dequantized")
    for key in (f"generate.{name}" for name in options.SAMPLING):
        if key in asked and not asked.get("generate.do_sample"):
            notices.no_effect(key, "greedy")


def libraries(model: Any, asked: Settings) -> dict[str, str]:
    """Return the versions of the libraries that this model runs on."""
    found = {"torch": str(torch.__version__), "transformers": transformers.__version__}
    if any(device.type == "cuda" for device in devices.holding(model)):
        found["cuda"] = str(torch.version.cuda or torch.version.hip)
    if asked.get("kernels"):
        found["kernels"] = version("kernels")
    if asked.get("quantization") in ("int8", "int4"):
        found["torchao"] = version("torchao")
    if "adapter" in asked:
        found["peft"] = version("peft")
    return found


def _has_kernels(model: Any) -> bool:
    """Tell whether any layer was replaced by a Hub kernel. `use_kernels` alone says only that it was tried."""
    if not model.use_kernels:
        return False

    from kernels import get_kernelized_layers

    replaced = get_kernelized_layers(model)
    return bool(replaced.layers or replaced.funcs)


def _experts_implementation(model: Any) -> str | None:
    """Return how the model's experts are computed, or None if it has none or transformers offers no choice."""
    if not hasattr(model, "_can_set_experts_implementation") or not model._can_set_experts_implementation():
        return None
    return str(model.config.get_text_config()._experts_implementation)

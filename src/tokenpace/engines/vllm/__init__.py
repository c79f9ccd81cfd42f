"""vLLM, through the user's own `vllm serve`."""

from collections.abc import Sequence
from shutil import which
from typing import Any, Literal

from tokenpace.engines import Engine, Progress
from tokenpace.engines.speculation import SPECULATION_SETTINGS, drafting
from tokenpace.records import Case, Settings

SERVER = "vllm"
INSTALL = "run `pip install vllm`, or name the `vllm` of another environment with --set server=PATH"

SETTINGS: dict[str, Any] = {
    "model": str,
    "tokenizer": str,
    "revision": str,
    "trust_remote_code": bool,
    "server": str,
    "server_args": str,
    "device": str,
    "dtype": Literal["auto", "float32", "float16", "bfloat16"],
    "threads": int,
    "quantization": str | None,
    "kv_cache": Literal["auto", "quantized", "fp8", "fp8_e4m3", "fp8_e5m2"],
    "prefill_step_size": int,
    "random_weights": bool,
    "compile": bool,
    **SPECULATION_SETTINGS,
}


def missing() -> str | None:
    """Say how to install vLLM, if it is not on PATH."""
    return None if which(SERVER) else INSTALL


def check(settings: Settings, cases: Sequence[Case]) -> None:
    if drafting(settings) and "draft_model" in settings:
        from tokenpace.engines.pairs import check_before_starting

        check_before_starting(settings, same_size_for="vLLM")


def load(settings: Settings, progress: Progress) -> Engine:
    from tokenpace.engines.vllm.engine import VllmEngine

    return VllmEngine(settings, progress)

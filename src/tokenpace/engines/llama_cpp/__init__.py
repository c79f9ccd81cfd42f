"""llama.cpp, through the user's own llama-server."""

import re
from collections.abc import Sequence
from shutil import which
from typing import Any, Literal

from tokenpace.engines import Engine, Progress
from tokenpace.engines.speculation import SPECULATION_SETTINGS, drafting
from tokenpace.records import Case, Settings

SERVER = "llama-server"
HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+):([\w.-]+)")
INSTALL = "run `brew install llama.cpp` or `conda install -c conda-forge llama.cpp`, or name it with --set server=PATH"

SETTINGS: dict[str, Any] = {
    "model": str,
    "revision": str,
    "trust_remote_code": bool,  # It is accepted and unused, as a GGUF file has no code.
    "server": str,
    "server_args": str,
    "device": str,
    "threads": int,
    "kv_cache": Literal["f16", "f32", "bf16", "quantized", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"],
    "prefill_step_size": int,
    **SPECULATION_SETTINGS,
}


def missing() -> str | None:
    """Say how to install llama-server, if it is not on PATH."""
    return None if which(SERVER) else INSTALL


def claims(settings: Settings) -> bool:
    """Tell whether the model is a GGUF file, or a `repo:quant` on the Hub."""
    model: str = settings["model"]
    return model.lower().endswith(".gguf") or bool(HUB_NAME.fullmatch(model))


def check(settings: Settings, cases: Sequence[Case]) -> None:
    if drafting(settings) and "draft_model" in settings:
        from tokenpace.engines.llama_cpp.speculation import check_local_pair

        check_local_pair(settings)


def load(settings: Settings, progress: Progress) -> Engine:
    from tokenpace.engines.llama_cpp.engine import LlamaCppEngine

    return LlamaCppEngine(settings, progress)

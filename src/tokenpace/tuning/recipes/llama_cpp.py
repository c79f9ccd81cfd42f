"""A recipe for llama.cpp: the command line of the server that the engine starts."""

import re
import shlex
from math import ceil
from typing import Any

from tokenpace.quoting import for_shell
from tokenpace.tuning.recipes.python_code import Source

SETTINGS = {"model", "trust_remote_code", "server", "server_args", "device", "threads", "kv_cache", "prefill_step_size"}
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+:[\w.-]+")
_CONTEXT_STEP = 256
_VARIABLES = {"LLAMA_ARG_CACHE_RAM": "0", "LLAMA_ARG_CTX_CHECKPOINTS": "0", "LLAMA_ARG_FIT": "off"}


def command(source: Source) -> tuple[dict[str, str], list[str]]:
    """Return the server's variables, and the lines of its command, quoted."""
    asked, in_effect, case = source.asked, source.in_effect, source.case
    model, slots, is_on_cpu = asked["model"], case.batch_size or 1, in_effect["device"] == "cpu"
    tokens = (case.prompt_tokens or source.longest_prompt) + (case.generation_tokens or 0) + 1
    context, step = slots * ceil(tokens / _CONTEXT_STEP) * _CONTEXT_STEP, in_effect["prefill_step_size"]
    is_on_the_hub = _HUB_NAME.fullmatch(model) and not model.lower().endswith(".gguf")
    lines: list[list[Any]] = [
        [asked.get("server", "llama-server"), "--hf-repo" if is_on_the_hub else "--model", model],
        ["--device", "none" if is_on_cpu else in_effect["device"], "--threads", in_effect["threads"]],
        ["--cache-type-k", in_effect["kv_cache"], "--cache-type-v", in_effect["kv_cache"]],
        ["--parallel", slots, "--ctx-size", context, "--ubatch-size", step, "--batch-size", max(step, context)],
        shlex.split(asked.get("server_args", "")),
    ]
    variables = _VARIABLES | ({} if is_on_cpu else {"LLAMA_ARG_N_GPU_LAYERS": "999"})
    return variables, [" ".join(for_shell(str(word)) for word in line) for line in lines if line]

"""Tells from a variant's settings whether it uses speculative decoding."""

import re

from tokenpace.records.work import Settings

_KEYS = ("draft_model", "prompt_lookup")
_TRANSFORMERS_KEYS = ("generate.prompt_lookup_num_tokens", "generate.assistant_early_exit", "generate.use_mtp")
# llama-server's flags that name a draft model or a method, in old and new spellings, and then vLLM's.
_SERVER_FLAG = re.compile(
    r"""(?<![^\s'"])(
        (-md|-hfd|-hfrd|--model-draft|--hf-repo-draft|--spec-draft-(model|hf)|--spec-default|--fim-\S+-spec)(?![\w-])
        | --spec-type(?![\s='"]+none(?![\w,]))
        | (-sc|--speculative-config|--spec-method|--spec-model)(?![\w-])
    )""",
    re.VERBOSE,
)
_LLAMA_VARIABLE = re.compile(r"env\.LLAMA_ARG_(SPEC_TYPE|SPEC_DRAFT_MODEL|SPEC_DRAFT_HF_REPO|MODEL_DRAFT|HFD_REPO)")


def speculative_setting(settings: Settings) -> str | None:
    """The setting or flag that switches speculation on, if there is one."""
    for key, value in settings.items():
        if (key in _KEYS + _TRANSFORMERS_KEYS or _LLAMA_VARIABLE.fullmatch(key)) and value and value != "none":
            return key
    flag = _SERVER_FLAG.search(str(settings.get("server_args", "")).replace("_", "-"))
    return f"{flag[1]} in server_args" if flag else None

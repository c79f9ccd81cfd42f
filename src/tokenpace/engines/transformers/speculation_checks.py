"""Refuses settings that transformers cannot combine with speculative decoding, without importing it."""

from collections.abc import Sequence

from tokenpace.engines.speculation import check_one_at_a_time, drafting
from tokenpace.errors import InputError
from tokenpace.records import Case, Settings

# Options of `generate` that switch speculation on by themselves.
_OWN_METHODS = ("generate.prompt_lookup_num_tokens", "generate.assistant_early_exit", "generate.use_mtp")
# Assisted generation ignores each of these settings, or fails with it, unless it has this value.
_NEEDED = {
    "batching": "static",
    "compile": False,
    "kv_cache": "dynamic",
    "logits": "last",
    "prefill_step_size": None,
    "generate.use_cache": True,
}


def own_method(settings: Settings) -> str | None:
    """Return the setting that switches on one of `generate`'s own ways to speculate, if there is one."""
    return next(filter(settings.get, _OWN_METHODS), None)


def check(settings: Settings, cases: Sequence[Case]) -> None:
    asked = drafting(settings)
    if not (method := asked.key if asked else own_method(settings)):
        return
    check_one_at_a_time(method, settings, cases, "transformers")
    # With one of its own methods, the length of a draft is the user's to give.
    ours = dict.fromkeys((*_OWN_METHODS, "generate.num_assistant_tokens") if asked else ())
    for key, needed in (_NEEDED | ours).items():
        if settings.get(key, needed) != needed:
            raise InputError(f"{key}={str(settings[key]).lower()} cannot be used with {method} on transformers")
    if asked and asked.model:
        from tokenpace.engines.pairs import check_before_starting

        check_before_starting(settings, same_size_for="transformers")

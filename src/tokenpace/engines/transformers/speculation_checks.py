"""What transformers cannot speculate with. Nothing here imports it, so the parent can refuse a plan at once."""

from collections.abc import Sequence

from tokenpace.engines.speculation import check_one_at_a_time, drafting
from tokenpace.errors import InputError
from tokenpace.records import Case, Settings

# Options of `generate` that switch speculation on by themselves.
OWN_METHODS = ("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")
# Assisted generation ignores each of these settings, or fails with it, unless it has this value.
_NEEDED = {
    "batching": "static",
    "compile": False,
    "kv_cache": "dynamic",
    "logits": "last",
    "prefill_step_size": None,
    "generate.use_cache": True,
    "generate.num_assistant_tokens": None,
    **{f"generate.{name}": None for name in OWN_METHODS},
}


def check(settings: Settings, cases: Sequence[Case]) -> None:
    if not (asked := drafting(settings)):
        return
    check_one_at_a_time(asked, settings, cases, "transformers")
    for key, needed in _NEEDED.items():
        if settings.get(key, needed) != needed:
            raise InputError(f"{key}={str(settings[key]).lower()} cannot be used with {asked.key} on transformers")
    if asked.model:
        from tokenpace.engines.pairs import check_before_starting

        check_before_starting(settings, same_size_for="transformers")

"""Refuses settings that mlx-lm cannot combine with speculative decoding, without importing it."""

from collections.abc import Sequence

from tokenpace.engines.speculation import check_one_at_a_time, drafting
from tokenpace.errors import InputError
from tokenpace.records import Case, Settings


def check(settings: Settings, cases: Sequence[Case]) -> None:
    if not (asked := drafting(settings)):
        return
    if not asked.model:
        raise InputError("mlx-lm has no prompt lookup: give a draft_model, or use transformers, llama.cpp or vllm")
    check_one_at_a_time(asked.key, settings, cases, "mlx-lm")

    from tokenpace.engines.pairs import check_before_starting

    check_before_starting(settings, same_size_for=None)

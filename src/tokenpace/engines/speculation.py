"""The settings of speculative decoding, as every engine that has it reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenpace.engines.notices import Notices
from tokenpace.errors import InputError
from tokenpace.records import Case, Settings, Trace

SPECULATION_SETTINGS: dict[str, Any] = {
    "draft_model": str | None,
    "draft_tokens": int | None,
    "prompt_lookup": Any | None,  # a number, true or false
}
MOST_DRAFT_TOKENS = 256
_LOOKUP_TOKENS = 10
_SHARED_WITH_THE_DRAFT = ("trust_remote_code", "dtype", "attention", "random_weights", "load.token")


@dataclass(frozen=True)
class Drafting:
    """How a variant drafts: with a model or, if it has none, by looking its last tokens up in those before."""

    model: str | None
    tokens: int | None  # the most in one step, or None for the engine's own default

    @property
    def key(self) -> str:
        """The setting that switched it on."""
        return "draft_model" if self.model else "prompt_lookup"

    def in_effect(self, tokens: int | None) -> Settings:
        """Return the settings to report, given the length of draft that the engine settled on."""
        return {"draft_tokens" if self.model else "prompt_lookup": tokens} if tokens else {}


def drafting(settings: Settings) -> Drafting | None:
    """Read how these settings draft, or return None if they do not."""
    model, tokens = settings.get("draft_model"), settings.get("draft_tokens")
    lookup = settings.get("prompt_lookup") or False
    if not isinstance(lookup, int) or lookup < 0:
        raise InputError(f"prompt_lookup={lookup} must be the number of tokens to draft in a step, true or none")
    if model and lookup:
        raise InputError("draft_model and prompt_lookup are two ways to draft: give each a --variant of its own")
    if lookup and lookup is not True and tokens not in (None, lookup):
        raise InputError(
            f"prompt_lookup={lookup} and draft_tokens={tokens} both set a draft's length: write prompt_lookup=true"
        )
    if lookup:
        tokens = tokens or (_LOOKUP_TOKENS if lookup is True else lookup)
    if tokens and tokens > MOST_DRAFT_TOKENS:
        raise InputError(f"that is {tokens:,} tokens in a draft, and the limit is {MOST_DRAFT_TOKENS}")
    return Drafting(model, tokens) if model or lookup else None


def draft_settings(settings: Settings) -> Settings:
    """Return the draft model's settings. It does not inherit those such as `revision` and `quantization`."""
    shared = {key: settings[key] for key in _SHARED_WITH_THE_DRAFT if key in settings}
    return shared | {"model": settings["draft_model"]}


def tokenizers_differ(settings: Settings) -> InputError:
    """Return the error for a draft model whose tokens are not the model's."""
    return InputError(
        f"{settings['draft_model']} cannot draft for {settings['model']}: their tokenizers differ. "
        "Choose a smaller model of the same family."
    )


def check_one_at_a_time(key: str, settings: Settings, cases: Sequence[Case], library: str) -> None:
    """Refuse batches and ranks with the setting `key`, for a library that speculates on one sequence at a time."""
    if (batch := max((case.batch_size or 1 for case in cases), default=1)) > 1:
        raise InputError(
            f"{key} needs a batch size of 1 with {library}, and a case has {batch:,}: use -b 1. "
            "llama.cpp and vLLM can speculate in batches."
        )
    if settings.get("ranks", 1) > 1:
        raise InputError(f"{key} cannot be used with ranks={settings['ranks']}")


def warn_of_idle_length(settings: Settings, notices: Notices) -> None:
    """Warn if `draft_tokens` is set although speculative decoding is off."""
    if "draft_tokens" in settings and not drafting(settings):
        notices.no_effect("draft_tokens", "needs", needed="draft_model or prompt_lookup")


def with_drafts(trace: Trace, drafted: int) -> Trace:
    """Add the counts of drafted and accepted tokens to a trace whose every tick is one step.

    A step gives one token of the model's own, and the rest are accepted drafts.
    """
    return replace(
        trace,
        drafted_tokens=drafted,
        accepted_tokens=trace.generated_tokens - len(trace.ticks),
        accepted_in_prefill=trace.tick_tokens[0] - 1 if trace.tick_tokens else None,
    )


def with_reported_drafts(trace: Trace, drafted: int, accepted: int, steps_seen: int) -> Trace:
    """Add a server's own counts to a trace. A server does not draft in its first step.

    It may count accepted tokens past the answer's end, and its stream may merge steps. Each can only make the accepted
    tokens seem more, so the lesser count is taken.
    """
    return replace(trace, drafted_tokens=drafted, accepted_tokens=min(accepted, trace.generated_tokens - steps_seen))

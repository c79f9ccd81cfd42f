"""What a variant was timed with that its quality score does not cover."""

from collections.abc import Iterator

from tokenpace.records import Run, Settings
from tokenpace.records.quality import Score

_SAMPLING = ("temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
_RESIDUAL_LENGTH = 128  # the default of transformers' quantized cache


def not_covered(run: Run, variant: str) -> Iterator[str]:
    """Name each such thing, with the reason, in words that can follow "its score does not cover"."""
    score = run.scores.get(variant)
    if not (score and score.passages):
        return
    own = run.loaded[variant].settings
    baseline = run.loaded.get(run.experiment.names[0], run.loaded[variant]).settings
    if own.get("batching") == "continuous":
        yield "the paged cache, as it was scored in static batches"
    if _leaves_scored_tokens_unquantized(own, score):
        yield "most of the quantized cache, as transformers had not yet quantized the scored tokens"
    step = own.get("prefill_step_size")
    if isinstance(step, int) and step != baseline.get("prefill_step_size") and step >= score.longest_prefill:
        yield "a prefill in steps, as no scored prompt was longer than prefill_step_size"
    if _sampling(own) != _sampling(baseline):
        yield "how its sampling differs from the baseline's, as the logits are scored before that"


def _leaves_scored_tokens_unquantized(settings: Settings, score: Score) -> bool:
    """Whether the scored tokens were too few to be quantized.

    transformers quantizes the prefill, and then nothing until `residual_length` more tokens have come.
    """
    if (settings.get("engine"), settings.get("kv_cache")) != ("transformers", "quantized"):
        return False
    config = given if isinstance(given := settings.get("generate.cache_config"), dict) else {}
    residual = given if isinstance(given := config.get("residual_length"), int) else _RESIDUAL_LENGTH
    # The fp8 backend quantizes each token as it comes.
    return config.get("backend") != "fp8" and residual >= max(passage.tokens for passage in score.passages)


def _sampling(settings: Settings) -> list[object]:
    return [settings.get(f"generate.{name}") for name in _SAMPLING] if settings.get("generate.do_sample") else []

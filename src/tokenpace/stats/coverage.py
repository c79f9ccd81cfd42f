"""What a variant was timed with that its quality score does not cover.

Each function names such things, with the reason, in words that can follow "its score does not cover".
"""

import re
from collections.abc import Iterator

from tokenpace.records import Run, Settings
from tokenpace.records.quality import unquantized_tokens
from tokenpace.stats.quality import Quality, quality

_SAMPLING = ("temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
# The flags of llama-server that steer the choice of a token, after the probabilities that it reports.
_STEERING_FLAG = re.compile(r"(?<!\S)(-l|-jf?|--(logit.bias|grammar|json.schema|spec.synth)[\w-]*)(?![\w-])")


def unscored_changes(run: Run, variant: str) -> Iterator[str]:
    """Name what can change a variant's outputs by more than rounding, and is not in its score."""
    score = run.scores.get(variant)
    if not (score and score.passages) or variant == run.experiment.names[0]:
        return
    own, baseline = _settings(run, variant)
    if max(map(unquantized_tokens, (own, baseline))) >= max(passage.tokens for passage in score.passages):
        yield "most of the quantized cache, as no passage was longer than its residual_length"
    if _sampling(own) != _sampling(baseline):
        yield "how its sampling differs from the baseline's, as the logits are scored before that"


def unscored_paths(run: Run, variant: str) -> Iterator[str]:
    """Name what does the same arithmetic in another order, and was not used in scoring."""
    score = run.scores.get(variant)
    if not (score and score.passages):
        return
    own, baseline = _settings(run, variant)
    if own.get("batching") == "continuous":
        yield "the paged cache, as it was scored in static batches"
    step = own.get("prefill_step_size")
    if isinstance(step, int) and step != baseline.get("prefill_step_size") and step >= score.longest_prefill:
        yield "a prefill in steps, as no scored prompt was longer than prefill_step_size"


def covering_quality(run: Run, variant: str) -> Quality | str | None:
    """Return a variant's quality as `quality` does, or else why its score cannot show it to be within a limit."""
    change = next(unscored_changes(run, variant), None)
    return f"scoring does not cover {change}" if change else quality(run, variant)


def _settings(run: Run, variant: str) -> tuple[Settings, Settings]:
    """Return the settings in effect of a variant and of the baseline."""
    own = run.loaded[variant]
    return own.settings, run.loaded.get(run.experiment.names[0], own).settings


def _sampling(settings: Settings) -> object:
    """Return what decides which token is chosen from the logits, or None for the likeliest."""
    if settings.get("generate.do_sample"):
        return [settings.get(f"generate.{name}") for name in _SAMPLING]
    arguments = str(settings.get("server_args", ""))
    return arguments if _STEERING_FLAG.search(arguments) else None

"""Each variant's quality, against the run's first."""

from dataclasses import replace
from typing import Any

from tokenpace.records import Run, notice
from tokenpace.stats.intervals import Figure
from tokenpace.stats.quality import Quality, quality
from tokenpace.summary.schema import Analysis, Figures, QualityResult

_UNKNOWN = Figure(value=None, low=None, high=None)


def add_quality(analysis: Analysis, run: Run) -> None:
    """Add `quality`, if the run was to be scored.

    Its baseline is always the run's first variant. The KL between two others does not follow from theirs with that one.
    """
    if not run.experiment.options.get("quality"):
        return
    analysis.figures["quality"] = results = [_result(run, name) for name in run.experiment.names[1:]]
    scored = {(one["baseline"], one["variant"]) for one in results if one["tokens"]}
    for number, one in enumerate(analysis.notices):
        if one.code == "outputs_differ" and (one.fields.get("baseline"), one.fields.get("variant")) in scored:
            analysis.notices[number] = replace(one, kind="outputs_differ.scored")  # There is no more need to guess.
    for name, score in run.scores.items():
        if score.passages and run.loaded[name].settings.get("batching") == "continuous":
            analysis.notices.append(replace(notice("scored_otherwise"), variant=name))


def _result(run: Run, variant: str) -> QualityResult:
    found, limit = quality(run, variant) or "the run stopped first", run.experiment.options.get("max_kl")
    scored = found if isinstance(found, Quality) else Quality(0, _UNKNOWN, _UNKNOWN, _UNKNOWN)
    kl = scored.kl["value"]
    return QualityResult(
        baseline=run.experiment.names[0],
        variant=variant,
        tokens=scored.tokens,
        kl=scored.kl,
        top1_agreement=scored.top1_agreement,
        perplexity_ratio=scored.perplexity_ratio,
        within_limit=None if limit is None else kl is not None and kl <= limit,
        message=found if isinstance(found, str) else None,
    )


def lacks_a_score(figures: Figures) -> bool:
    """Whether `run` was asked for a score that it could not give."""
    return figures["command"] == "run" and any(one["message"] for one in figures.get("quality", []))


def flat_quality(figures: Figures, variant: str) -> dict[str, Any]:
    """A variant's quality as the columns of a flat row."""
    flat: dict[str, Any] = {}
    for one in (one for one in figures.get("quality", []) if one["variant"] == variant):
        flat["quality_baseline"] = one["baseline"]
        for name in ("kl", "top1_agreement", "perplexity_ratio"):
            figure = one[name]
            flat |= {name: figure["value"], f"{name}_low": figure["low"], f"{name}_high": figure["high"]}
    return flat


def nats(value: float | None, digits: int = 2) -> str:
    """A KL in plain decimals, however small."""
    if value is None:
        return "-"
    rounded = f"{value:.{digits - 1}e}"
    return f"{float(rounded):.{max(0, digits - 1 - int(rounded.partition('e')[2]))}f}" if value else "0"


def kl_text(kl: Figure, words: str = "", digits: int = 2) -> str:
    """A KL with its interval, as in "0.012 (0.010-0.015)". Any `words` go before the interval."""
    value = " ".join(filter(None, [nats(kl["value"], digits), words]))
    return f"{value} ({nats(kl['low'], digits)}-{nats(kl['high'], digits)})" if kl["low"] and kl["high"] else value


def unscored_text(result: QualityResult) -> str:
    return f"{result['variant']} has no quality score, as {str(result['message']).rstrip('.')}."

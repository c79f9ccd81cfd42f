"""A variant's quality, with 95% intervals over passages.

The tokens of a passage share a subject and a context, so it is the passages that count as independent.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, sqrt

from tokenpace.records import Case, Run
from tokenpace.records.quality import PassageScore
from tokenpace.stats.intervals import ALPHA, Estimate, Figure, student_quantile

LEAST_KL = 1e-6  # Any less is the rounding of float32.


@dataclass(frozen=True)
class Quality:
    tokens: int
    kl: Figure  # nats a token
    top1_agreement: Figure
    perplexity_ratio: Figure  # the variant's over the baseline's


def quality(run: Run, variant: str) -> Quality | str | None:
    """A variant's quality against the run's first, or why it could not be scored, or None if it is still to be."""
    if score := run.scores.get(variant):
        return score.error or estimate(score.passages)
    if not working_case(run, variant):
        return "it failed in every case"
    reference = run.experiment.names[0]
    if variant != reference and isinstance(why := quality(run, reference), str):
        return f"the baseline has no score, as {why}"
    return None


def is_over(kl: float, limit: float) -> bool:
    """Whether a KL exceeds --max-kl. Rounding never does, even where the limit is 0."""
    return kl > limit and kl >= LEAST_KL


def working_case(run: Run, variant: str) -> Case | None:
    """The first case in which this variant has not failed."""
    return next((case for case in run.experiment.cases if not run.failure(variant, case)), None)


def estimate(passages: Sequence[PassageScore]) -> Quality:
    counts = [passage.tokens for passage in passages]
    return Quality(
        sum(counts),
        _divergence([passage.kl for passage in passages], counts),
        _share([passage.agreed for passage in passages], counts),
        _ratio([passage.extra_loss for passage in passages], counts),
    )


def _mean_a_token(sums: Sequence[float], counts: Sequence[int]) -> tuple[float, float | None]:
    """The mean over all tokens, and how far its interval reaches. One passage gives no interval."""
    mean, passages = sum(sums) / sum(counts), len(counts)
    if passages < 2:
        return mean, None
    squares = sum((total - mean * count) ** 2 for total, count in zip(sums, counts, strict=True))
    return mean, student_quantile(passages, ALPHA) * sqrt(squares * passages / (passages - 1)) / sum(counts)


def _divergence(sums: Sequence[float], counts: Sequence[int]) -> Figure:
    """The mean KL. It is never negative and has a long tail, so its interval is taken on the log scale."""
    mean, half_width = _mean_a_token(sums, counts)
    if half_width is None:
        return Figure(value=mean, low=None, high=None)
    factor = exp(half_width / mean) if mean else 1
    return Figure(value=mean, low=mean / factor, high=mean * factor)


def _share(hits: Sequence[int], counts: Sequence[int]) -> Figure:
    """Wilson's interval, for as many independent tokens as would scatter as much as these passages do."""
    share, half_width = _mean_a_token(hits, counts)
    if half_width is None:
        return Figure(value=share, low=None, high=None)
    errors = student_quantile(len(counts), ALPHA)
    independent = min(sum(counts), share * (1 - share) * (errors / half_width) ** 2) if half_width else sum(counts)
    weight = errors**2 / independent
    centre, half = share + weight / 2, sqrt(weight * share * (1 - share) + weight**2 / 4)
    low, high = (centre - half) / (1 + weight), (centre + half) / (1 + weight)
    return Figure(value=share, low=max(0.0, min(low, share)), high=min(1.0, max(high, share)))


def _ratio(log_sums: Sequence[float], counts: Sequence[int]) -> Figure:
    mean, half_width = _mean_a_token(log_sums, counts)
    if half_width == 0:
        return Figure(value=exp(mean), low=exp(mean), high=exp(mean))
    return Estimate(mean, None if half_width is None else (half_width, half_width)).figure()

"""A model's prediction of one token, kept small, and another model's divergence from it.

The likeliest tokens and the rest's mass give most of the KL, but never all: lumping the rest together hides how
those tokens differ among themselves. A few of them are drawn to estimate that part.
"""

from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np

from tokenpace.errors import MeasureError
from tokenpace.records.quality import PassageScore

# No token past this rank is drawn, so that an engine which lists only its own likeliest tokens can still be compared.
DEPTH = 256
_KEPT = 32
_DRAWN = 16
_LEAST_LOG_PROB = -100.0  # A token that a model rules out would otherwise make the mean infinite.


@dataclass(frozen=True)
class Distribution:
    """A model's log-probabilities for the next token, over its whole vocabulary."""

    log_probs: Any
    floor: float = _LEAST_LOG_PROB  # the least that any one token is taken to have
    exact: dict[int, float] = field(default_factory=dict)  # tokens that are known to lie below the floor

    @classmethod
    def of_logits(cls, logits: Any, floor: float = _LEAST_LOG_PROB) -> "Distribution":
        logits = np.asarray(logits, dtype=np.float64)
        if not np.isfinite(highest := logits.max()):
            raise MeasureError("error", "its logits are not all numbers (NaN or infinity)")
        return cls(logits - highest - np.log(np.exp(logits - highest).sum()), floor)

    @property
    def best(self) -> int:
        return int(self.log_probs.argmax())

    def of(self, tokens: list[int]) -> list[float]:
        """These tokens' log-probabilities. A model's vocabulary may be padded less far than another's."""
        size = len(self.log_probs)
        found = (max(float(self.log_probs[token]), self.floor) if token < size else self.floor for token in tokens)
        return [max(self.exact.get(token, one), _LEAST_LOG_PROB) for token, one in zip(tokens, found, strict=True)]

    def of_all_but(self, tokens: list[int]) -> float:
        """The logarithm of the other tokens' mass. It is summed, since one less these would be mostly rounding."""
        probs = np.exp(self.log_probs)
        probs[[token for token in tokens if token < len(probs)]] = 0
        return float(np.log(max(probs.sum(), np.exp(_LEAST_LOG_PROB))))

    def ranked(self) -> list[int]:
        """The likeliest tokens, in order."""
        depth = min(DEPTH, len(self.log_probs))
        tokens = np.argpartition(-self.log_probs, depth - 1)[:depth]
        return [int(token) for token in tokens[np.argsort(-self.log_probs[tokens], kind="stable")]]

    def draw(self, tokens: list[int], count: int, random: Random) -> list[int]:
        """Draw from these tokens by their probabilities, one from each of `count` equal parts of their mass."""
        if not tokens:
            return []
        mass = np.cumsum(np.exp(self.of(tokens)))
        places = np.searchsorted(mass, (np.arange(count) + random.random()) / count * mass[-1])
        return [tokens[place] for place in places]


@dataclass(frozen=True)
class Prediction:
    """What is kept of the baseline's distribution at one token of a passage."""

    token: int  # the one that came next
    best: int
    kept: list[int]
    drawn: list[int]  # from the rest
    log_probs: list[float]  # of `token`, `kept` and `drawn`
    rest: float  # the logarithm of the mass of all but `kept`

    @classmethod
    def of(cls, distribution: Distribution, token: int | None, random: Random) -> "Prediction":
        """Summarize a distribution. With no `token` given, the model's own is sampled."""
        ranked = distribution.ranked()
        token = distribution.draw(ranked, 1, random)[0] if token is None else token
        kept, drawn = ranked[:_KEPT], distribution.draw(ranked[_KEPT:], _DRAWN, random)
        log_probs = distribution.of([token, *kept, *drawn])
        return cls(token, distribution.best, kept, drawn, log_probs, distribution.of_all_but(kept))

    def compared_with(self, other: Distribution) -> PassageScore:
        """The score of this one token."""
        own = np.array(self.log_probs)
        gaps = own - other.of([self.token, *self.kept, *self.drawn])
        kept, drawn = slice(1, 1 + len(self.kept)), slice(1 + len(self.kept), None)
        of_rest = self.rest - other.of_all_but(self.kept) + _divergence_within(gaps[drawn])
        kl = np.exp(own[kept]) @ gaps[kept] + np.exp(self.rest) * of_rest
        return PassageScore(1, max(0.0, float(kl)), int(other.best == self.best), float(gaps[0]))


def _divergence_within(gaps: Any) -> float:
    """The KL among some tokens, from the differences in log-probability of a sample of them.

    A difference that they all share is not part of it. The last factor is Bessel's correction, as for a variance.
    """
    if len(gaps) < 2:
        return 0.0
    return float(np.log(np.mean(np.exp(gaps.mean() - gaps))) * len(gaps) / (len(gaps) - 1))

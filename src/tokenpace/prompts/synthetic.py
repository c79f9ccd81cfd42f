"""Draw seeded prompts of an exact length. Workers import this, so it uses only the standard library."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from random import Random
from typing import Any, Protocol

from tokenpace.records import Case, Prompt, Request

_LARGEST_GROUP = 64


class Alphabet(Protocol):
    """What an engine's synthetic prompts are made of."""

    def draw(self, random: Random, tokens: int) -> Prompt:
        """Draw a random prompt of this many tokens."""

    def serves(self, other: "Alphabet") -> bool:
        """Whether an engine with the other alphabet should be given prompts from this one."""


@dataclass(frozen=True)
class Vocabulary:
    """An alphabet of all the token ids that are not special.

    Drawing on all of them keeps a mixture of experts from using only a few experts.
    """

    size: int
    special: frozenset[int] = frozenset()

    @cached_property
    def _ordinary(self) -> list[int]:
        return [token for token in range(self.size) if token not in self.special]

    def draw(self, random: Random, tokens: int) -> list[int]:
        return random.choices(self._ordinary, k=tokens)

    def serves(self, other: Alphabet) -> bool:
        return isinstance(other, Vocabulary) and other.size == self.size


@dataclass(frozen=True)
class Lengths:
    """A length for each request, drawn evenly from a range.

    Each run of `group` requests covers the whole range, so that one trial has about as much work as the next.
    """

    least: int
    most: int
    seed: str = ""
    group: int = 1

    @classmethod
    def of(cls, case: Case, name: str, seed: str, requests: int) -> "Lengths":
        """The lengths of a case's "prompt_tokens" or "generation_tokens", for a trial of so many requests."""
        most = getattr(case, name) or 0
        return cls(getattr(case, f"min_{name}") or most, most, f"{seed}/{name}", min(requests, _LARGEST_GROUP))

    def __getitem__(self, position: int) -> int:
        if self.least == self.most:
            return self.most
        number, place = divmod(position, self.group)
        return self.least + int(_shares(f"{self.seed}/{number}", self.group)[place] * (self.most - self.least + 1))


@lru_cache(maxsize=8)
def _shares(seed: str, count: int) -> list[float]:
    """A random number from each of so many equal parts of 0 to 1, in random order."""
    random = Random(seed)
    return [(part + random.random()) / count for part in random.sample(range(count), count)]


@dataclass(frozen=True)
class SyntheticRequests(Sequence[Request]):
    """Random requests, each drawn from the seed when it is asked for.

    The worker draws them, so a huge case costs the parent process no memory.
    """

    alphabet: Alphabet
    seed: str
    size: int
    prompt_lengths: Lengths
    answer_lengths: Lengths

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        position = range(self.size)[index]  # This raises the IndexError that ends iteration.
        random = Random(f"{self.seed}/{position}")
        return Request(self.alphabet.draw(random, self.prompt_lengths[position]), self.answer_lengths[position])


@dataclass(frozen=True)
class Cycle(Sequence[Request]):
    """A sequence of `size` requests that starts at row `offset` and repeats the rows as needed."""

    rows: Sequence[Request]
    offset: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        position = range(self.size)[index]  # This raises the IndexError that ends iteration.
        return self.rows[(self.offset + position) % len(self.rows)]

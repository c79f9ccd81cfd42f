"""Token ids, as the in-process engines record them."""

from collections.abc import Mapping, Sequence, Set
from hashlib import blake2b

from tokenpace.records import Trace, fingerprint


def id_set(value: int | Sequence[int] | None) -> set[int]:
    """A config names one id, several or none."""
    return set() if value is None else {value} if isinstance(value, int) else set(value)


def vocabulary_digest(ids: Mapping[str, int]) -> str:
    """Of the plain words alone, which every file format spells alike."""
    words = sorted((token, word) for word, token in ids.items() if word.isascii() and word.isalpha())
    return blake2b(repr(words).encode(), digest_size=8).hexdigest()


def token_trace(
    sent: float, ticks: Sequence[float], prompt: list[int], output: list[int], eos: Set[int], ignore_eos: bool
) -> Trace:
    first_eos = next((place for place, token in enumerate(output) if token in eos), None)
    return Trace(
        sent,
        ticks,
        prompt_tokens=len(prompt),
        generated_tokens=len(output),
        end="length" if ignore_eos or first_eos is None else "eos",
        fingerprint=fingerprint(prompt, output),
        ignored_eos_at=first_eos if ignore_eos else None,
    )

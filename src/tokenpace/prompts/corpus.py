"""Cuts prompts of an exact length from real text. Workers import this, so it uses only the standard library."""

import re
from dataclasses import dataclass
from random import Random

from tokenpace.errors import MeasureError
from tokenpace.prompts.synthetic import Alphabet

_PROSE = re.compile(r"[A-Z][^|>=+]{120,}[.:]")  # a paragraph of sentences, and not a table, a heading or code


def built_in_text() -> str:
    """Return some 50,000 tokens of English: the prose of the language reference that comes with every Python.

    Its help topics quote each other, so repeated paragraphs are left out. They would be easy to draft.
    """
    from pydoc_data.topics import topics

    paragraphs = (" ".join(one.split()) for topic in topics.values() for one in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(filter(_PROSE.fullmatch, paragraphs)))


@dataclass(frozen=True)
class Corpus:
    """An alphabet whose prompts are passages of one text, from random places."""

    opening: list[int]  # what the tokenizer puts before any text, such as BOS
    ids: list[int]

    def check_length(self, tokens: int) -> None:
        if tokens > len(self.ids):
            message = f"the built-in text has only {len(self.ids):,} tokens: give longer prompts with --dataset"
            raise MeasureError("too_long", message)

    def draw(self, random: Random, tokens: int) -> list[int]:
        start = random.randrange(len(self.ids) - tokens + 1)
        return (self.opening + self.ids[start : start + tokens])[:tokens]

    def serves(self, other: Alphabet) -> bool:
        return self == other

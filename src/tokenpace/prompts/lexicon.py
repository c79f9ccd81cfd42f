"""Random text that encodes to an exact number of tokens. Standard library only.

Decoding random ids does not give that, since the text encodes differently. But tokenizers never
join across a space, so words whose costs are known one by one add up.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from random import Random

from tokenpace.errors import InputError, MeasureError
from tokenpace.prompts.synthetic import Alphabet

# How many tokens each text has, special ones included.
Count = Callable[[list[str]], list[int]]

_MOST_TOKENS_A_WORD = 4
_MOST_WORDS = 50_000
_OPENERS = 10_000


@dataclass(frozen=True)
class Lexicon:
    openers: Sequence[str]  # a text's first word, which has no space before it
    least: int  # the tokens of a prompt that is only an opener
    words: Sequence[tuple[str, int]]
    universal: bool = False  # other tokenizers are to be given this same text
    lenient: bool = False  # a length below the least gives the least

    def draw(self, random: Random, tokens: int) -> str:
        if tokens < self.least and not self.lenient:
            raise MeasureError("error", f"the shortest prompt, with its special tokens, is {self.least} tokens")
        parts, left = [random.choice(self.openers)], max(0, tokens - self.least)
        while left:
            for word, cost in random.choices(self.words, k=max(1, left // _MOST_TOKENS_A_WORD)):
                if cost <= left:
                    parts.append(word)
                    left -= cost
        return "".join(parts)

    def serves(self, other: Alphabet) -> bool:
        return self.universal


def build_lexicon(vocabulary: Iterable[str], count: Count) -> Lexicon:
    """From the decoded entries of a tokenizer's vocabulary."""
    candidates = sorted({word for entry in vocabulary if (word := entry.strip()).isalpha()})
    if not candidates:
        raise InputError("this tokenizer has no words to make text from: use --dataset")
    candidates = Random(0).sample(candidates, min(len(candidates), _MOST_WORDS))
    alone = count(candidates[:_OPENERS])
    least = min(alone)
    openers = [word for word, tokens in zip(candidates, alone, strict=False) if tokens == least]

    def priced(pieces: list[str]) -> list[tuple[str, int]]:
        costs = (tokens - least for tokens in count([openers[0] + piece for piece in pieces]))
        return [(piece, cost) for piece, cost in zip(pieces, costs, strict=True) if 0 < cost <= _MOST_TOKENS_A_WORD]

    words = priced([" " + word for word in candidates])
    if all(cost > 1 for _, cost in words):  # as where a space is always a token of its own
        words += priced(["."])
    # A chat template may put a space before the opener, which must then cost no more.
    single = {word for word, cost in words if cost == 1}
    openers = [word for word in openers if f" {word}" in single] or openers
    lexicon = Lexicon(openers, least, words)
    lengths = [least + 1, least + 100, least + 5000]
    if all(cost > 1 for _, cost in words) or count([lexicon.draw(Random(n), n) for n in lengths]) != lengths:
        raise InputError("cannot make text of an exact length for this tokenizer: use --dataset")
    return lexicon

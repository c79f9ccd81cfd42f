"""Make random text that encodes to an exact number of tokens.

Decoding random ids does not give that, since the text encodes differently. But tokenizers never
join across a space, so words whose costs are known one by one add up.
Workers import this, so it uses only the standard library.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from random import Random

from tokenpace.errors import InputError, MeasureError
from tokenpace.prompts.synthetic import Alphabet

# A function that counts the tokens of each text, special ones included.
Count = Callable[[list[str]], list[int]]

_MOST_TOKENS_A_WORD = 4
_MOST_WORDS = 50_000
_OPENERS = 10_000


@dataclass(frozen=True)
class Lexicon:
    """An alphabet of words whose lengths in tokens are known."""

    openers: Sequence[str]  # Words that can start a text, and so have no space before them.
    least: int  # The length in tokens of the shortest prompt, which is one opener.
    words: Sequence[tuple[str, int]]  # Each word, with its leading space, and the tokens that it adds.
    universal: bool = False  # Whether engines with other tokenizers get this same text.
    lenient: bool = False  # Whether too short a length gives the shortest prompt instead of an error.

    def draw(self, random: Random, tokens: int) -> str:
        """Draw an opener, then add random words until the text has this many tokens."""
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
    """Build a lexicon from the decoded entries of a tokenizer's vocabulary, and check that its lengths add up."""
    candidates = sorted({word for entry in vocabulary if (word := entry.strip()).isalpha()})
    if not candidates:
        raise InputError("this tokenizer has no words to make text from: use --dataset")
    candidates = Random(0).sample(candidates, min(len(candidates), _MOST_WORDS))
    alone = count(candidates[:_OPENERS])
    least = min(alone)
    openers = [word for word, tokens in zip(candidates, alone, strict=False) if tokens == least]

    def with_costs(pieces: list[str]) -> list[tuple[str, int]]:
        """Pair each piece with the tokens that it adds to a text, leaving out those that add none or too many."""
        costs = (tokens - least for tokens in count([openers[0] + piece for piece in pieces]))
        return [(piece, cost) for piece, cost in zip(pieces, costs, strict=True) if 0 < cost <= _MOST_TOKENS_A_WORD]

    words = with_costs([" " + word for word in candidates])
    if all(cost > 1 for _, cost in words):  # Some tokenizers make every space a token of its own.
        words += with_costs(["."])
    # A chat template may put a space before the opener, which must then cost no more.
    single = {word for word, cost in words if cost == 1}
    openers = [word for word in openers if f" {word}" in single] or openers
    lexicon = Lexicon(openers, least, words)
    lengths = [least + 1, least + 100, least + 5000]
    if all(cost > 1 for _, cost in words) or count([lexicon.draw(Random(n), n) for n in lengths]) != lengths:
        raise InputError("cannot make text of an exact length for this tokenizer: use --dataset")
    return lexicon

"""Reads a chunk without parsing its JSON, where it only repeats the one before it with other text.

Nearly all of a stream's chunks do, and parsing them would be most of what the client spends after a trial.
"""

import re
from dataclasses import dataclass
from json.decoder import scanstring  # type: ignore[attr-defined]

_TEXT_OPENS = re.compile(r'"(?:content|reasoning_content|reasoning|text)": ?"(?!")')
_RISING_COUNT = re.compile(r'("(?:completion|total)_tokens": ?)([0-9]{1,15})(?=[,}])')


@dataclass(slots=True)
class Repeat:
    """A chunk's JSON, with a gap for its text. Any running counts in it rise by one from each chunk to the next."""

    before: str
    after: str  # with %d for each count, if it has any
    counts: tuple[int, ...]
    seen: int = 0  # how many chunks have repeated it

    @classmethod
    def of(cls, chunk: str) -> "Repeat | None":
        """Guess where a valid chunk's text is. The caller checks the guess, by parsing what `with_text` gives."""
        if not (opening := _TEXT_OPENS.search(chunk)):
            return None
        try:
            after = chunk[scanstring(chunk, opening.end())[1] :]
        except ValueError:
            return None
        counts = tuple(int(digits) for _, digits in _RISING_COUNT.findall(after))
        return cls(
            chunk[: opening.end()], _RISING_COUNT.sub(r"\1%d", after.replace("%", "%%")) if counts else after, counts
        )

    def with_text(self, text: str, step: int) -> str:
        """The chunk that would come so many after the first, with a text that needs no escaping."""
        return f'{self.before}{text}"{self._ending(step)}'

    def _ending(self, step: int) -> str:
        return self.after % tuple([count + step for count in self.counts]) if self.counts else self.after

    def next_text(self, chunk: str) -> str | None:
        """Return a chunk's text if it is the next repeat, character for character."""
        if not chunk.startswith(self.before):
            return None
        try:
            text, end = scanstring(chunk, len(self.before))
        except ValueError:
            return None
        if not text or chunk[end:] != (self._ending(self.seen + 1) if self.counts else self.after):
            return None
        self.seen += 1
        return text  # type: ignore[no-any-return]

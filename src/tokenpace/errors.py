"""The two kinds of failure: the user's input, and a measurement that went wrong."""

from collections.abc import Iterable
from difflib import get_close_matches

from tokenpace.records import Status


class InputError(ValueError):
    """An option, file or model cannot be used as given. The message names the cause."""


class MeasureError(Exception):
    """One case or variant could not be measured. The others still can."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return self.message


def suggestion(word: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown X": the nearest known word, or else all of them."""
    choices = sorted(known)
    nearest = get_close_matches(word, choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."


def one_line(error: BaseException) -> str:
    """A library's exception, cut to what fits in a message."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 400 else text[:400] + "..."

"""One request as it happened."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Literal

MARK_WIDTH = 4

# How a server held an answer back. "buffered": it came in one chunk or one burst. "hidden": no text came at
# all, and the only tick is the answer's end.
Delivery = Literal["buffered", "hidden"]


@dataclass
class Trace:
    """One request as it happened. Times are seconds from any origin that its trial shares."""

    sent: float
    ticks: Sequence[float]
    prompt_tokens: int
    generated_tokens: int
    end: Literal["length", "eos", "failed"] = "length"
    tick_tokens: Sequence[int] | None = None  # None: one token a tick
    fingerprint: str | None = None
    wasted_slots: int | None = None  # padding, and steps spent finished in a running batch
    prompt_bytes: int | None = None
    due: float | None = None
    error: str | None = None  # "cause: detail"
    asked_tokens: int | None = None  # where a server was asked for an exact length
    least_prompt_tokens: int | None = None  # what the client knows that it sent
    cached_tokens: int | None = None
    estimated: bool | None = None  # the counts are not the server's own
    ignored_eos_at: int | None = None  # how many tokens came before the first EOS, where that ended nothing
    known_tokens: int | None = None  # how many the fingerprint covers, if the engine hides ids or forbids EOS
    delivery: Delivery | None = None  # None: the ticks show when the tokens were generated

    def __post_init__(self) -> None:
        self.ticks = array("d", self.ticks)  # a quarter of a list's memory
        self.tick_tokens = self.tick_tokens and array("I", self.tick_tokens)

    def since(self, origin: float) -> "Trace":
        """This trace with times from `origin`, to a tenth of a microsecond."""
        ticks = [round(tick - origin, 7) for tick in self.ticks]
        due = None if self.due is None else round(self.due - origin, 7)
        return replace(self, sent=round(self.sent - origin, 7), ticks=ticks, due=due)

    @property
    def start(self) -> float:
        return self.sent if self.due is None else self.due

    @property
    def decoded_tokens(self) -> int:
        """Tokens after the first tick."""
        return self.generated_tokens - (self.tick_tokens[0] if self.tick_tokens else 1)


def fingerprint(prompt: object, output: Iterable[object]) -> str:
    """A mark for the prompt, then one for each longer prefix of the output.

    Two fingerprints show where two outputs part, and give away neither prompt nor output.
    """
    running = blake2b(digest_size=MARK_WIDTH // 2)
    marks = []
    for piece in (prompt, *output):
        running.update(repr(piece).encode() + b"\0")
        marks.append(running.hexdigest())
    return "".join(marks)

"""What an engine is asked to do."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

Settings = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """A chat's messages and the tools that it offers, both as OpenAI's API spells them."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None


Prompt = list[int] | str | Conversation


@dataclass(frozen=True)
class Case:
    """One size of work. `prompt_tokens` is None for real prompts."""

    prompt_tokens: int | None
    generation_tokens: int | None = None
    batch_size: int | None = None
    concurrency: int | None = None
    rate: float | None = None

    def sizes(self) -> dict[str, Any]:
        return {k: v for k, v in asdict(self).items() if v is not None or k == "prompt_tokens"}

    def __str__(self) -> str:
        return ", ".join(f"{key.split('_')[0]} {size:,}" for key, size in asdict(self).items() if size)


def fits_context(prompt_tokens: int, max_tokens: int, context: int | None) -> bool:
    return context is None or prompt_tokens + max_tokens - 1 <= context  # the last token is never fed back


@dataclass(frozen=True)
class Variant:
    """One way of doing the work, as it was asked for."""

    name: str
    settings: Settings


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    max_tokens: int

    @property
    def ids(self) -> list[int]:
        """The prompt of an engine that takes token ids."""
        assert isinstance(self.prompt, list)
        return self.prompt


@dataclass(frozen=True)
class TurnPlan:
    """How a job pauses, so that variants can take turns within a trial."""

    seconds: float  # about how long a turn is
    prefill_turns: int  # for each batch
    decode_turns: int  # for each step of decoding, if a step is longer than a turn
    decode_steps: int  # in each turn, if it is shorter
    variants: int  # that take turns


@dataclass(frozen=True)
class Job:
    """The work of one trial. It leans on no earlier job, so a restarted or remote worker does the same work."""

    case: Case
    requests: Sequence[Request]
    ignore_eos: bool = True
    due: Sequence[float] | None = None  # in an open loop, when each request is to start
    duration: float | None = None  # in a closed loop, when to stop starting requests
    longest_prompt: int | None = None  # of the whole data set, of which a warm-up has only a part
    template_args: dict[str, Any] = field(default_factory=dict)  # for an engine that applies the template itself
    turns: TurnPlan | None = None

    def cut_to(self, max_tokens: int) -> "Job":
        """This job with no answer longer than so many tokens."""
        return replace(self, requests=[Request(one.prompt, min(one.max_tokens, max_tokens)) for one in self.requests])

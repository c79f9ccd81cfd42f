"""What an engine is asked to do."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tokenpace.records.constraints import Amount, Count

Settings = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """A chat's messages and the tools that it offers, both as OpenAI's API spells them."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None

    @classmethod
    def of(cls, prompt: "Prompt") -> "Conversation":
        """Return a conversation as it is, and text as a user's message."""
        return prompt if isinstance(prompt, Conversation) else cls([{"role": "user", "content": prompt}])


Prompt = list[int] | str | Conversation


@dataclass(frozen=True)
class Case:
    """One size of work. `prompt_tokens` is None for real prompts, and both lengths are None for a trace."""

    prompt_tokens: Count | None
    generation_tokens: Count | None = None
    batch_size: Count | None = None
    concurrency: Count | None = None
    rate: Amount | None = None
    speed: Amount | None = None  # how many times faster than it was recorded a trace is replayed
    # Where these are set, lengths are drawn from a range, whose top is `prompt_tokens` or `generation_tokens`.
    min_prompt_tokens: Count | None = None
    min_generation_tokens: Count | None = None

    @property
    def level_kind(self) -> str:
        """The name of the field that says how much load a server is under."""
        return "speed" if self.speed else "rate" if self.rate else "concurrency"

    @property
    def level(self) -> float:
        return self.speed or self.rate or self.concurrency or 1

    def at_level(self, level: Any) -> "Case":
        return replace(self, **{self.level_kind: level})

    def size_names(self) -> list[str]:
        """The sizes that it has, with a range as one."""
        return [name for name, size in asdict(self).items() if size and not name.startswith("min_")]

    def size_text(self, name: str) -> str:
        """One of the sizes as the command line takes it, but with thousands separated."""
        least, size = getattr(self, f"min_{name}", None), f"{getattr(self, name):,.15g}"
        return f"{least:,}..{size}" if least else size

    def sizes(self) -> dict[str, Any]:
        return {k: v for k, v in asdict(self).items() if v is not None or k == "prompt_tokens"}

    def __str__(self) -> str:
        return ", ".join(f"{name.split('_')[0]} {self.size_text(name)}" for name in self.size_names())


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
    prompt_tokens: int | None = None  # the length that a synthetic text was made to have
    shared_tokens: int | None = None  # how many of those earlier requests had too, where sharing was asked for
    # What a user goes on to say, each time after the server's answer. None if this is not a conversation.
    later_turns: "tuple[Request, ...] | None" = None
    line: int | None = None  # in a trace's file
    shared_fraction: float | None = None  # of a data set's row, the part of its text that begins another row too

    @property
    def ids(self) -> list[int]:
        """The prompt of an engine that takes token ids."""
        assert isinstance(self.prompt, list)
        return self.prompt


@dataclass(frozen=True)
class SlicePlan:
    """How a job pauses, so that variants can take turns within a trial."""

    seconds: float  # about how long a slice is
    prefill_slices: int  # for each batch
    decode_slices: int  # for each step of decoding, if a step is longer than a slice
    decode_steps: int  # in each slice, if it is shorter
    variants: int  # that take turns


@dataclass(frozen=True)
class Shard:
    """Which part of a load test's job one of several clients sends. By default it is the whole."""

    client: int = 0
    clients: int = 1
    origin: float = 0.0  # of the trial's times, as this client's `perf_counter` reads it

    def users(self, count: int) -> range:
        """Return the numbers of this client's users, out of `count`."""
        return range(self.client, count, self.clients)

    def requests(self, count: int, users: int | None) -> Iterator[int]:
        """Yield the numbers of this client's requests. They go round the users, or in an open loop the clients."""
        wave = users or self.clients
        numbers = (first + user for first in range(0, count, wave) for user in self.users(wave))
        return (number for number in numbers if number < count)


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
    turns: SlicePlan | None = None
    think_time: float = 0.0  # how long a user waits after each answer
    stagger: float = 0.0  # in a closed loop, the seconds over which the users' first requests are spread
    shard: Shard | None = None  # set if several clients share it
    salt_tokens: int = 0  # the most that were put before each prompt to keep it out of the server's cache

    def cut_to(self, max_tokens: int) -> "Job":
        """This job with no answer longer than so many tokens."""
        requests = [replace(one, max_tokens=min(one.max_tokens, max_tokens)) for one in self.requests]
        return replace(self, requests=requests)

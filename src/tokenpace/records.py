"""What is asked of an engine and what it recorded. Every figure is a function of these records.

Standard library only: workers import this. Fields are saved in results files by name, so a new
field needs a default and an old one keeps its meaning.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from hashlib import blake2b
from typing import Any, Literal

Settings = dict[str, Any]
Conversation = list[dict[str, Any]]
Prompt = list[int] | str | Conversation
Status = Literal["ok", "out_of_memory", "too_long", "timeout", "error"]
Command = Literal["run", "tokenize", "load"]

MARK_WIDTH = 4
_USUAL_CACHE_BYTES = 32 << 20
SHARDED = "the model is sharded over ranks"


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


@dataclass(frozen=True)
class Job:
    """The work of one trial."""

    case: Case
    requests: Sequence[Request]
    ignore_eos: bool = True
    due: Sequence[float] | None = None  # in an open loop, when each request is to start
    duration: float | None = None  # in a closed loop, when to stop starting requests
    longest_prompt: int | None = None  # of the whole data set, of which a warm-up has only a part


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


@dataclass(frozen=True)
class Notice:
    """Something that a reader of the figures must know."""

    code: str
    message: str
    variant: str | None = None


@dataclass(frozen=True)
class Shape:
    """What a model reads and computes. Parameters are those that multiply one token, so of active experts only."""

    dense_bytes: int  # the stored weights that every step reads
    expert_bytes: int
    active_share: float  # of the experts, for one token
    attention_parameters: int
    feed_forward_parameters: int
    head_parameters: int
    hidden: int
    query_width: int  # of all heads together
    kv_bytes: float  # for one token in one layer
    windows: list[int | None]  # for each layer, how many tokens it attends to at most

    def is_cached(self, device: str, environment: dict[str, Any]) -> bool:
        """Whether so much of it stays in a CPU's cache that the bandwidth of memory says nothing of its speed."""
        cache: int = environment.get("cpu_cache_bytes") or _USUAL_CACHE_BYTES
        return device == "cpu" and self.dense_bytes + self.expert_bytes <= 2 * cache


@dataclass(frozen=True)
class Outline:
    """A model as its config describes it, and the device that it would go on."""

    weights_bytes: int
    note: str | None
    shape: Shape | str
    dtype: str
    element_bytes: int
    eager_heads: int  # 0 unless attention builds its whole matrix
    context_tokens: int | None
    device: str
    free_bytes: int | None  # on a GPU
    process_bytes: int  # Python and its libraries, on a CPU


@dataclass(frozen=True)
class Limits:
    """The best that a device was seen to do."""

    device: str
    bandwidth: float  # bytes a second
    matmul: dict[str, float]  # operations a second, by dtype
    threads: int | None = None  # on a CPU
    disturbed: bool = False  # something else was running

    def dtype_for(self, arithmetic: str | None) -> str:
        """Kernels that pick their own dtype are held to the fastest that they might."""
        candidates = self.matmul.keys() - ({"int8"} if arithmetic else set())
        return arithmetic if arithmetic in self.matmul else max(sorted(candidates), key=self.matmul.__getitem__)

    def operations(self, arithmetic: str | None) -> float:
        return self.matmul[self.dtype_for(arithmetic)]


@dataclass(frozen=True)
class Loaded:
    """A variant as it really loaded."""

    settings: Settings
    libraries: dict[str, str] = field(default_factory=dict)
    load_s: float | None = None
    weights_bytes: int | None = None
    context_tokens: int | None = None
    memory_kind: str | None = None
    variant: str = ""
    vocabulary: str | None = None  # a digest
    shape: Shape | str | None = None  # or why it is unknown
    hardware: str | None = None  # torch's name for the one device that holds the model
    arithmetic: str | None = None  # the dtype of its matrix products; "float" for any but integers, None for any


@dataclass(frozen=True)
class Usage:
    """Where the time went while a trial was set up and run, in seconds. It explains noise."""

    wall: float = 0.0
    worker_cpu: float = 0.0
    machine_cpu: float = 0.0
    stolen_cpu: float = 0.0


@dataclass(frozen=True)
class ClientLag:
    """How late a load test's event loop ran, in seconds, and the share of a core that it used."""

    mean: float
    p99: float
    busy: float


@dataclass(frozen=True)
class Trial:
    """One timed job. Trials with the same case, round and index had the same prompts."""

    variant: str
    case: Case
    traces: list[Trace]
    round: int = 0  # workers are restarted between rounds
    index: int = 0
    alone: bool = False  # the other variants were unloaded, so theirs is not a neighbour in time
    started: float = 0.0  # Unix time
    peak_memory_bytes: int | None = None
    usage: Usage = Usage()
    lag: ClientLag | None = None
    rank_peaks: list[int | None] | None = None  # of which `peak_memory_bytes` is the sum


@dataclass(frozen=True)
class Compilation:
    """Time that a warm-up spent compiling."""

    variant: str
    case: Case
    seconds: float


@dataclass(frozen=True)
class Failure:
    """Why a case was not measured, or with no case, why its variant did not load."""

    variant: str
    case: Case | None
    status: Status
    message: str


@dataclass(frozen=True)
class Header:
    command: Command
    plan: dict[str, Any]
    variants: list[Variant]
    cases: list[Case]
    environment: dict[str, Any]
    format: int = 1


@dataclass(frozen=True)
class End:
    """The plan was carried out to its end, and then the devices' limits were measured."""

    limits: dict[str, Limits] | None = None  # by variant


Record = Loaded | Trial | Compilation | Failure | Notice | End


class Run:
    """The records of one run, indexed."""

    def __init__(self, header: Header, records: Iterable[Record] = ()) -> None:
        self.header = header
        self.cases = frozenset(header.cases)
        self.loaded: dict[str, Loaded] = {}
        self.compilations: list[Compilation] = []
        self.notices: list[Notice] = []
        self.limits: dict[str, Limits] = {}
        self.finished = False
        self._trials: dict[tuple[str, Case], list[Trial]] = {}
        self._failures: dict[tuple[str, Case | None], Failure] = {}
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        self.finished = isinstance(record, End)
        match record:
            case Loaded():
                self.loaded.setdefault(record.variant, record)
                self._failures.pop((record.variant, None), None)
            case Trial():
                self._trials.setdefault((record.variant, record.case), []).append(record)
            case Compilation():
                self.compilations.append(record)
            case Failure():
                self._failures[record.variant, record.case] = record
            case Notice():
                self.notices.append(record)
            case End():
                self.limits = record.limits or {}

    def trials(self, variant: str, case: Case) -> list[Trial]:
        return self._trials.get((variant, case), [])

    def requests_sent(self, variant: str) -> int:
        return sum(len(trial.traces) for case in self.header.cases for trial in self.trials(variant, case))

    def failure(self, variant: str, case: Case | None) -> Failure | None:
        return self._failures.get((variant, case)) or self._failures.get((variant, None))

    @property
    def is_empty(self) -> bool:
        return not self._trials

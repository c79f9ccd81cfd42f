"""Every option, declared once. The flags and a plan file's keys follow, and `keywords.py` types it for the API."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from tokenpace.plan.values import (
    Choices,
    Fraction,
    Headers,
    LengthList,
    Memory,
    PairLists,
    Pairs,
    PositiveSeconds,
    Rates,
    Samples,
    Seconds,
    Size,
    Sizes,
    SloLimits,
    Speeds,
    Turns,
    dtype_name,
)
from tokenpace.records import CommandName, Variant
from tokenpace.records.experiment import DEFAULT_MAX_TIME

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS = (  # the sections of --help
    "Sizes",
    "Traffic",
    "Real prompts",
    "What to run and compare",
    "How to measure",
    "Targets and gates",
    "Files and output",
)
CASES, TRAFFIC, PROMPTS, SETTINGS, METHOD, GATE, OUTPUT = GROUPS
SWITCH = ""  # the metavar of a flag that takes no value
BUILT_IN = "built-in"  # what --quality is with no file


@dataclass(frozen=True)
class Flag:
    """How an option looks on the command line."""

    group: str
    metavar: str
    help: str
    aliases: tuple[str, ...] = ()
    repeats: bool = False


@dataclass(frozen=True)
class Setting(Flag):
    """A flag that is short for `--set NAME=VALUE`."""


def _metrics_page(value: Any) -> Any:
    return "/metrics" if value is True else value or None


def _path_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _quality_text(value: Any) -> Any:
    return BUILT_IN if value is True else _path_text(value) or None


class Options(BaseModel):
    """Options that are parsed and checked as they are given. One with a `Flag` is on the command line too."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def flags(cls) -> dict[str, Flag]:
        fields = cls.model_fields.items()
        return {name: item for name, field in fields for item in field.metadata if isinstance(item, Flag)}


# fmt: off
class Gate(Options):
    margin: Annotated[Fraction, Flag(GATE, "PERCENT", "Speeds that differ by less than this are the same.")] = 0.02
    fail_if_slower: Annotated[Fraction | None, Flag(
        GATE, "PERCENT", "Exit 3 if a variant is slower by over this, or 4 if it seems so but is not sure.")] = None
    fail_if_unclear: Annotated[bool, Flag(
        GATE, SWITCH, "Exit 3 too if a slowdown past --fail-if-slower cannot be ruled out.")] = False
    fail_if_memory_grows: Annotated[Fraction | None, Flag(
        GATE, "PERCENT", "Exit 3 if a variant's peak memory is above the baseline's by more than this.")] = None

    def has_gate(self) -> bool:
        return self.fail_if_slower is not None or self.fail_if_memory_grows is not None


class CompareOptions(Gate):
    drift: Annotated[Fraction, Flag(
        GATE, "PERCENT", "How much this machine's speed varies from run to run (a standard deviation).")] = 0.02


class FitOptions(Options):
    prompt_tokens: Annotated[Size, Flag(CASES, "N", "The prompt's length; k is 1,024.", ("-p",))] = 512
    generation_tokens: Annotated[Size, Flag(CASES, "N", "Tokens to generate.", ("-g", "--max-new-tokens"))] = 128
    batch_size: Annotated[Size, Flag(CASES, "N", "The batch size.", ("-b", "-bs"))] = 1
    memory: Annotated[Memory | None, Flag(
        SETTINGS, "SIZE", "The memory to fit in, such as 24GiB. Default: what the device has free.")] = None
    dtype: Annotated[Literal["auto", "float32", "float16", "bfloat16"], BeforeValidator(dtype_name), Flag(
        SETTINGS, "NAME", "float32, float16, bfloat16, or auto for the model's.")] = "auto"
    device: Annotated[str, Flag(SETTINGS, "NAME", "cpu, mps, cuda, cuda:N, cuda:all, or auto for the best.")] = "auto"
    revision: Annotated[str | None, Flag(SETTINGS, "NAME", "A branch, tag or commit on the Hub.")] = None
    trust_remote_code: Annotated[bool, Flag(SETTINGS, SWITCH, "Run code that comes with the model.")] = False


class Plan(Gate):
    """What all the measuring commands share."""

    command: ClassVar[CommandName]
    dimensions: ClassVar[tuple[str, ...]]
    default_settings: ClassVar[dict[str, Any]] = {"model": DEFAULT_MODEL}
    default_vary: ClassVar[dict[str, list[Any]]] = {}

    prompt_tokens: Annotated[LengthList, Flag(
        CASES, "N,...", "Lengths of synthetic prompts, or ranges such as 256..2k; k is 1,024.", ("-p",))] = [512]
    cases: list[dict[str, Any]] = []

    dataset: Annotated[str | None, BeforeValidator(_path_text), Flag(
        PROMPTS, "FILE|HUB_ID", "Real prompts in place of -p: a file, a data set's folder or a Hub id.")] = None
    dataset_config: Annotated[str | None, Flag(PROMPTS, "NAME", "The data set's configuration.")] = None
    split: Annotated[str | None, Flag(PROMPTS, "NAME", "The data set's split.")] = None
    column: Annotated[str | None, Flag(PROMPTS, "NAME", "The column that holds the prompts.")] = None
    samples: Annotated[Samples, Flag(
        PROMPTS, "N|batch", "Use the first N rows, or exactly one batch. Default: all rows.")] = None
    chat: Annotated[bool, Flag(PROMPTS, SWITCH, "Send plain text through the chat template too.")] = False
    template_arg: Annotated[Pairs, Flag(
        PROMPTS, "KEY=VALUE", "A variable for the chat template.", repeats=True)] = {}

    set: Annotated[Pairs, Flag(SETTINGS, "KEY=VALUE", "Fix a setting for all variants.", repeats=True)] = {}
    vary: Annotated[Choices, Flag(
        SETTINGS, "KEY=A,B", "Compare a variant for each value. The first is the baseline.", repeats=True)] = {}
    variant: Annotated[PairLists, Flag(
        SETTINGS, "'KEY=V KEY=V'", "Add a variant; name= labels it. The first is the baseline.", repeats=True)] = []
    baseline: Annotated[str | None, Flag(SETTINGS, "NAME", "The variant that the others are compared with.")] = None
    model: Annotated[Any, Setting(SETTINGS, "MODEL", "The model.")] = None
    tokenizer: Annotated[Any, Setting(SETTINGS, "NAME", "A tokenizer other than the model's.")] = None

    num_trials: Annotated[Size | None, Flag(
        METHOD, "N", "Trials a case. Default: until --precision or --max-time; a plain run, about 5.", ("-n",))] = None
    precision: Annotated[Fraction | None, Flag(
        METHOD, "PERCENT", "Stop a case once its intervals are this tight. Default: 2%; 0.5-1% for a speedup.")] = None
    max_time: Annotated[PositiveSeconds, Flag(
        METHOD, "SECONDS", "Stop a case after this much time in trials.")] = DEFAULT_MAX_TIME
    warmup: Annotated[int, Field(ge=0), Flag(METHOD, "N", "Untimed batches before each case.")] = 1
    delay: Annotated[Seconds, Flag(METHOD, "SECONDS", "A pause before each trial, to cool down.")] = 0
    seed: Annotated[int, Flag(METHOD, "N", "Seeds the prompts and the order of trials.")] = 0
    timeout: Annotated[PositiveSeconds, Flag(METHOD, "SECONDS", "Give up on a batch that takes longer.")] = 600
    workers: Annotated[Literal["auto", "together", "alternate"], Flag(
        METHOD, "auto|together|alternate", "Keep all variants loaded, or load one at a time.")] = "auto"
    rounds: Annotated[Size | None, Flag(
        METHOD, "N", "Restart the workers so often. Default: up to 20 in a comparison.")] = None
    interleave: Annotated[Literal["auto", "steps", "trials"], Flag(
        METHOD, "auto|steps|trials", "How finely variants take turns. auto takes steps where that is fair.")] = "auto"
    cold_starts: Annotated[bool, Flag(METHOD, SWITCH, "Start each worker anew, with its imports; never fork.")] = False

    output: Annotated[Path | None, Flag(
        OUTPUT, "FILE", "A report if it ends in .html, .md, .csv or .json; else the results file.", ("-o",))] = None
    label: Annotated[str | None, Flag(OUTPUT, "TEXT", "A name for this run, which `tokenpace history` shows.")] = None
    resume: Annotated[bool, Flag(
        OUTPUT, SWITCH, "Measure what the results file lacks; a larger -n or --max-time adds trials.")] = False
    retry_failed: Annotated[bool, Flag(OUTPUT, SWITCH, "Resume, and measure the rows that failed again.")] = False

    def hidden_settings(self) -> dict[str, Any]:
        """Return the settings that engines are given beside a variant's own, and that are never saved."""
        return {}

    def check_variant(self, variant: Variant) -> None:
        """Raise `InputError` if this command cannot do its work on a variant."""

    def secrets(self) -> list[str]:
        """Return the credentials among the options, beside those in the variants' settings."""
        return []

    def worker_timeout(self) -> float:
        """Return how long a worker may say nothing before it counts as hung."""
        return self.timeout

    def measures_limits(self) -> bool:
        """Return whether the device's bandwidth and arithmetic are measured too, for the roofline."""
        return False


class LocalPlan(Plan):
    batch_size: Annotated[Sizes, Flag(CASES, "N,...", "Batch sizes.", ("-b", "-bs"))] = [1]
    threads: Annotated[Any, Setting(SETTINGS, "N", "CPU threads.")] = None
    trust_remote_code: Annotated[Any, Setting(SETTINGS, SWITCH, "Run code that comes with the model.")] = None


class GeneratingPlan(Plan):
    generation_tokens: Annotated[LengthList, Flag(
        CASES, "N,...", "Tokens to generate, or ranges; 1 is prefill only.", ("-g", "--max-new-tokens"))] = [128]
    ignore_eos: Annotated[bool, Flag(PROMPTS, SWITCH, "Generate exactly -g tokens for real prompts too.")] = False
    price: Annotated[Any, Setting(
        SETTINGS, "DOLLARS", "What the hardware costs an hour. Gives the cost of a million tokens.")] = None


class RunPlan(LocalPlan, GeneratingPlan):
    command: ClassVar[CommandName] = "run"
    dimensions = ("prompt_tokens", "generation_tokens", "batch_size")
    default_settings: ClassVar[dict[str, Any]] = {"model": DEFAULT_MODEL, "engine": "transformers"}

    engine: Annotated[Any, Setting(
        SETTINGS, "NAME", "transformers, mlx, llama.cpp or vllm. Default: by the model's format.")] = None
    device: Annotated[Any, Setting(SETTINGS, "NAME", "cpu, mps, cuda, cuda:N or cuda:all. Default: the best.")] = None
    dtype: Annotated[Any, Setting(SETTINGS, "NAME", "fp32, fp16 or bf16. Default: the model's.")] = None
    random_weights: Annotated[Any, Setting(SETTINGS, SWITCH, "Build the model from its config alone.")] = None
    prefill_step_size: Annotated[Any, Setting(SETTINGS, "N", "Prefill so many tokens at a time.")] = None
    quantize_activations: Annotated[Any, Setting(
        SETTINGS, SWITCH, "Quantize activations as well as weights.", ("-qa",))] = None
    ranks: Annotated[Any, Setting(SETTINGS, "N", "Shard the model over so many processes, by tensors.")] = None
    pipeline: Annotated[Any, Setting(SETTINGS, SWITCH, "Shard it by layers instead.")] = None

    corpus: Literal["built-in"] | None = None  # Synthetic prompts are cut from real text. Speculation sets it.
    no_limits: Annotated[bool, Flag(METHOD, SWITCH, "Do not measure the device's limits; give no roofline.")] = False
    ray: Annotated[str | None, Field(min_length=1), Flag(
        METHOD, "ADDRESS", "Measure on the nodes or GPUs of a running Ray cluster: HOST:PORT, or auto.")] = None
    quality: Annotated[str | None, BeforeValidator(_quality_text), Flag(
        METHOD, "[FILE]", "Score each variant against the baseline: on this text, or on its own answers.")] = None
    max_kl: Annotated[float | None, Field(ge=0), Flag(
        GATE, "NATS", "Exit 3 if a variant's KL from the baseline is over this. It implies --quality.")] = None

    def measures_limits(self) -> bool:
        return not self.no_limits


class TokenizePlan(LocalPlan):
    command = "tokenize"
    dimensions = ("prompt_tokens", "batch_size")
    default_vary: ClassVar[dict[str, list[Any]]] = {"mode": ["sequential", "batch"]}

    prompt_tokens: Annotated[LengthList, Flag(
        CASES, "N,...", "Lengths of synthetic texts; k is 1,024.", ("-p",))] = [20000]
    batch_size: Annotated[Sizes, Flag(CASES, "N,...", "Texts a batch.", ("-b", "-bs"))] = [1, 2, 4, 8]


class LoadPlan(GeneratingPlan):
    command = "load"
    dimensions = ("prompt_tokens", "generation_tokens", "concurrency", "rate", "speed")
    default_settings: ClassVar[dict[str, Any]] = {}

    concurrency: Annotated[Sizes, Flag(CASES, "N,...", "Users, each with one request (a closed loop).", ("-c",))] = [1]
    rate: Annotated[Rates, Flag(CASES, "R,...", "Requests a second, in place of -c (an open loop).")] = []
    arrivals: Annotated[Literal["poisson", "constant"], Flag(
        CASES, "poisson|constant", "How --rate spaces requests.")] = "poisson"
    requests: Annotated[Size | None, Flag(
        CASES, "N", "Requests, or conversations, a trial. Default: enough to settle, or all of --dataset.")] = None
    duration: Annotated[PositiveSeconds | None, Flag(CASES, "SECONDS", "Start requests for this long a trial.")] = None

    shared_prefix: Annotated[Size | None, Flag(TRAFFIC, "N", "A system prompt of N tokens before each prompt.")] = None
    prefixes: Annotated[Size, Flag(TRAFFIC, "K", "How many different ones there are.")] = 1
    turns: Annotated[Turns, Flag(
        TRAFFIC, "N|all", "Conversations of N turns, or a data set's in full. --rate then counts new ones.")] = None
    think_time: Annotated[Seconds, Flag(TRAFFIC, "SECONDS", "How long a user pauses after each answer.")] = 0
    trace: Annotated[str | None, BeforeValidator(_path_text), Flag(
        TRAFFIC, "FILE", "Replay a Mooncake, Azure or BurstGPT trace. --samples takes its first rows.")] = None
    speed: Annotated[Speeds, Flag(TRAFFIC, "X,...", "Replay it so many times as fast.")] = [1]
    find: Annotated[Literal["concurrency", "rate", "speed"] | None, Flag(
        TRAFFIC, "concurrency|rate|speed", "Search for the highest that meets --slo.")] = None
    max_level: Annotated[float | None, Field(ge=1e-4, le=1e6), Flag(
        TRAFFIC, "N", "The highest that --find tries. Default: 1,024 users, 256 a second or 64x.")] = None
    max_search_time: Annotated[PositiveSeconds | None, Flag(
        TRAFFIC, "SECONDS", "Start no probe after a search has taken this long. Default: 30m.")] = None
    server_metrics: Annotated[str | None, BeforeValidator(_metrics_page), Flag(
        TRAFFIC, "[URL]", "Read the server's Prometheus page during trials: /metrics, or the one named.")] = None

    url: Annotated[Any, Setting(SETTINGS, "URL", "The server.")] = None
    endpoint: Annotated[Any, Setting(SETTINGS, "chat|completions", "The endpoint. Default: chat.")] = None
    api_key_env: Annotated[str | None, Flag(
        SETTINGS, "NAME", "The key's variable. Default: OPENAI_API_KEY, for OpenAI, Azure and loopback only.")] = None
    header: Annotated[Headers, Flag(SETTINGS, "'NAME: VALUE'", "A header for every request.", repeats=True)] = {}

    warmup: Annotated[int, Field(ge=0), Flag(METHOD, "N", "Untimed requests before each case.")] = 1
    seed: Annotated[int, Flag(METHOD, "N", "Seeds the lengths, the arrivals and the order of trials.")] = 0
    salt: Annotated[str | None, Field(min_length=1), Flag(
        METHOD, "TEXT|none", "Keeps prompts out of the server's cache. Default: new in each run. none repeats them.")
    ] = None
    timeout: Annotated[PositiveSeconds, Flag(METHOD, "SECONDS", "A request that takes longer has failed.")] = 600
    clients: Annotated[Size, Flag(METHOD, "N", "Send the load from so many processes; each needs a core.")] = 1
    ray: Annotated[str | None, Field(min_length=1), Flag(
        METHOD, "ADDRESS", "Spread the clients over a running Ray cluster: HOST:PORT, or auto.")] = None
    slo: Annotated[SloLimits, Flag(
        GATE, "ttft=500ms,...", "Limits on ttft, tpot or latency: of each request, or as ttft.p90=1s.")] = {}
    slo_target: Annotated[Fraction, Field(gt=0, le=1), Flag(
        GATE, "PERCENT", "A level meets --slo if this many of its requests do.")] = 0.99
    max_error_rate: Annotated[Fraction, Flag(GATE, "PERCENT", "A row is an error if more requests fail.")] = 0.01

    def hidden_settings(self) -> dict[str, Any]:
        access = {"headers": self.header, "api_key_env": self.api_key_env, "timeout": self.timeout}
        needs = {"conversations": self.turns, "system_prompts": self.shared_prefix, "trace": self.trace}
        return {"client": access | needs | {"server_metrics": self.server_metrics}}

    def secrets(self) -> list[str]:
        key = os.environ.get(self.api_key_env or "", "").strip()
        return [*self.header.values(), key]

    def worker_timeout(self) -> float:
        return self.timeout + 120  # the client times requests out by itself
# fmt: on

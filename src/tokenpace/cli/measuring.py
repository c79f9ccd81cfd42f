"""The commands that measure, and save a results file."""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenpace.cli.flags import Details, Json, with_flags
from tokenpace.cli.output import plain_errors, show, show_summary
from tokenpace.errors import InputError
from tokenpace.plan.options import DEFAULT_MODEL, LoadPlan, Plan, RunPlan, TokenizePlan
from tokenpace.profiling.options import ProfilePlan
from tokenpace.quoting import for_shell
from tokenpace.report.progress import StderrDisplay
from tokenpace.report.streams import say
from tokenpace.results.places import REPORT_SUFFIXES
from tokenpace.tuning.options import TunePlan

Model = Annotated[
    str | None, typer.Argument(metavar="MODEL", help=f"A Hub id, a folder or a .gguf file. Default: {DEFAULT_MODEL}.")
]
Url = Annotated[str | None, typer.Argument(metavar="URL", help="The server, with or without /v1.")]
PlanFile = Annotated[Path | None, typer.Option("--plan", metavar="FILE", help="Options from TOML; flags override it.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show what the libraries print.")]

_LENGTHS = ("prompt_tokens", "generation_tokens")
_SIZES = (*_LENGTHS, "batch_size")


def _measure(
    kind: type[Plan],
    subject: str | None,
    *,
    plan: PlanFile = None,
    details: Details = False,
    as_json: Json = False,
    verbose: Verbose = False,
    **options: Any,
) -> None:
    """Measure a model or a server, print the summary, and exit. Its keywords are flags of each command here."""
    from tokenpace import api

    with plain_errors(), closing(StderrDisplay(verbose)) as display:
        if subject is not None:
            key = "url" if kind is LoadPlan else "model"
            if options.get(key) not in (None, subject):
                raise InputError(f"{key} is given twice")
            options[key] = subject
        try:
            summary = api.measure(kind, options | {"plan": plan}, display)
            exit_code = summary.exit_code
        except api.Interrupted as interrupted:
            summary, exit_code = interrupted.summary, 130
    if not summary.path:
        return  # this is one of several ranks, and rank 0 reports
    path = for_shell(str(summary.path))
    with plain_errors():
        try:
            show(summary, "json" if as_json else "table", details=details)
        finally:  # The files do not depend on standard output.
            say(f"Saved {path}")
            if report := summary._report:
                show_summary(summary, REPORT_SUFFIXES[report.suffix.lower()], report, details, [summary.path])
    if not (details or as_json):
        say(f"For more: tokenpace report {path} --details")
    raise typer.Exit(exit_code)


@with_flags(
    RunPlan,
    *_SIZES,
    "dtype",
    "vary",
    "variant",
    "dataset",
    "quality",
    "fail_if_slower",
    "output",
    and_those_of=_measure,
)
def run(subject: Model = None, **options: Any) -> None:
    """Measure a model's prefill, decode and memory.

    \b
    Examples:
      tokenpace run MODEL --dtype float32 -p 64,512 -g 32 -b 1,4
      tokenpace run MODEL --random-weights -p 1k,4k,8k -g 1
      tokenpace run MODEL --vary attention=sdpa,eager --set logits=all
      tokenpace run MODEL --dataset prompts.jsonl --chat -b 8 --vary batching=static,continuous
      tokenpace run MODEL --variant engine=transformers --variant 'engine=llama.cpp model=q8.gguf'
      tokenpace run MODEL --vary quantization=none,int8 --quality
      tokenpace run MODEL --vary ranks=1,2
      tokenpace run --plan examples/context-length.toml

    Settings include attention, batching, compile, kv_cache, quantization, server_args, python and env.NAME;
    docs/engines.md lists them all.
    """
    _measure(RunPlan, subject, **options)


@with_flags(TunePlan, *_SIZES, "goal", "max_kl", "max_memory", "budget", "output", and_those_of=_measure)
def tune(subject: Model = None, **options: Any) -> None:
    """Find the fastest way to run a model on this machine.

    It keeps within limits on quality and memory, and finds the candidates itself unless --vary or --variant give them.

    \b
    Examples:
      tokenpace tune MODEL -p 512 -g 128 --max-kl 0.05 --max-memory 1GiB --budget 600
      tokenpace tune model-f16.gguf --goal decode_tps --budget 20m
      tokenpace tune MODEL --vary engine=transformers,mlx --vary quantization=none,int8,int4
    """
    _measure(TunePlan, subject, **options)


@with_flags(ProfilePlan, *_SIZES, "dtype", "vary", "output", "perfetto", and_those_of=_measure)
def profile(subject: Model = None, **options: Any) -> None:
    """Show where a model's time goes: by part, and by kind of work.

    \b
    Examples:
      tokenpace profile MODEL
      tokenpace profile MODEL -p 512 -g 32 --vary attention=sdpa,eager -o profile.html
      tokenpace profile MODEL -b 8 --perfetto trace.json
    """
    _measure(ProfilePlan, subject, **options)


@with_flags(TokenizePlan, "prompt_tokens", "batch_size", "dataset", "vary", "output", and_those_of=_measure)
def tokenize(subject: Model = None, **options: Any) -> None:
    """Measure a tokenizer.

    By default it compares one text at a time with one batched call.

    \b
    Examples:
      tokenpace tokenize MODEL -p 20000 -b 1,2,4,8
      tokenpace tokenize --dataset prompts.txt -b 32 --set mode=batch --vary model=A,B
    """
    _measure(TokenizePlan, subject, **options)


@with_flags(
    LoadPlan,
    *_LENGTHS,
    "concurrency",
    "rate",
    "slo",
    "find",
    "turns",
    "trace",
    "tokenizer",
    "output",
    and_those_of=_measure,
)
def load(subject: Url = None, **options: Any) -> None:
    """Measure an OpenAI-compatible server, and find its capacity.

    \b
    Examples:
      tokenpace load http://127.0.0.1:8000 -p 512 -g 128 -c 1,8,64
      tokenpace load URL --rate 2,4,8 --duration 30 --slo ttft=500ms,tpot=50ms
      tokenpace load URL --turns 5 --think-time 5 --find concurrency --slo ttft.p90=1s,tpot=100ms
      tokenpace load URL --trace azure.csv --speed 1,2,4 --server-metrics
      tokenpace load --set 'launch=llama-server -m a.gguf --port {port}'
    """
    _measure(LoadPlan, subject, **options)

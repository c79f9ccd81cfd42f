"""The commands. Each imports what it needs when it runs, so that --help is quick."""

import shlex
import sys
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenpace.cli.flags import with_flags
from tokenpace.cli.help import SectionedCommand
from tokenpace.cli.optional_values import OptionalValuesCommand
from tokenpace.cli.output import plain_errors, show, show_answer
from tokenpace.cli.progress import StderrDisplay
from tokenpace.errors import InputError
from tokenpace.plan.options import DEFAULT_MODEL, CompareOptions, FitOptions, LoadPlan, Plan, RunPlan, TokenizePlan
from tokenpace.plan.profile import ProfilePlan
from tokenpace.plan.tuning import TunePlan
from tokenpace.report.saving import SUFFIXES, take_report_file

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,  # its panels cut long flags short
    pretty_exceptions_enable=False,  # they can print local variables, and so secrets
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

Model = Annotated[
    str | None, typer.Argument(metavar="MODEL", help=f"A Hub id, a folder or a .gguf file. Default: {DEFAULT_MODEL}.")
]
PlanFile = Annotated[Path | None, typer.Option("--plan", metavar="FILE", help="Options from TOML; flags override it.")]
Json = Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")]
Details = Annotated[bool, typer.Option("--details", help="Print every table, and not only the answer and one.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show what the libraries print.")]
Format = Annotated[str | None, typer.Option("--format", metavar="NAME", help="table, markdown, csv, json or html.")]
Target = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="Write the report to this file."),
]

_LENGTHS = ("prompt_tokens", "generation_tokens")
_SIZES = (*_LENGTHS, "batch_size")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tokenpace {version('tokenpace')}")
        raise typer.Exit


@app.callback()
def _main(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Benchmarks of LLM inference that a sceptic can rely on.

    \b
    Examples:
      tokenpace run HuggingFaceTB/SmolLM2-135M-Instruct -p 64,512 -g 32 -b 1,4
      tokenpace run MODEL --vary dtype=bfloat16,float32
      tokenpace tune MODEL
      tokenpace profile MODEL
      tokenpace load URL --find concurrency --slo ttft.p90=1s
      tokenpace compare main.jsonl branch.jsonl --fail-if-slower 5%

    Exit codes: 0 all measured, 1 something was not, 2 bad input, 3 the gate tripped, 130 interrupted.
    """


@app.command(cls=OptionalValuesCommand)
@with_flags(RunPlan, *_SIZES, "dtype", "vary", "variant", "dataset", "quality", "fail_if_slower", "output")
def run(
    subject: Model = None,
    *,
    plan: PlanFile = None,
    details: Details = False,
    as_json: Json = False,
    verbose: Verbose = False,
    **options: Any,
) -> None:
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
    _measure(RunPlan, "model", subject, options | {"plan": plan}, as_json=as_json, verbose=verbose, details=details)


@app.command(cls=OptionalValuesCommand)
@with_flags(TunePlan, *_SIZES, "goal", "max_kl", "max_memory", "budget", "output")
def tune(
    subject: Model = None,
    *,
    plan: PlanFile = None,
    details: Details = False,
    as_json: Json = False,
    verbose: Verbose = False,
    **options: Any,
) -> None:
    """Find the fastest way to run a model on this machine.

    It keeps within limits on quality and memory, and finds the candidates itself unless --vary or --variant give them.

    \b
    Examples:
      tokenpace tune MODEL -p 512 -g 128 --max-kl 0.05 --max-memory 1GiB --budget 600
      tokenpace tune model-f16.gguf --goal decode_tps --budget 20m
      tokenpace tune MODEL --vary engine=transformers,mlx --vary quantization=none,int8,int4
    """
    _measure(TunePlan, "model", subject, options | {"plan": plan}, as_json=as_json, verbose=verbose, details=details)


@app.command(cls=OptionalValuesCommand)
@with_flags(ProfilePlan, *_SIZES, "dtype", "vary", "output", "perfetto")
def profile(
    subject: Model = None,
    *,
    plan: PlanFile = None,
    details: Details = False,
    as_json: Json = False,
    verbose: Verbose = False,
    **options: Any,
) -> None:
    """Show where a model's time goes: by part, and by kind of work.

    \b
    Examples:
      tokenpace profile MODEL
      tokenpace profile MODEL -p 512 -g 32 --vary attention=sdpa,eager -o profile.html
      tokenpace profile MODEL -b 8 --perfetto trace.json
    """
    with plain_errors():
        target = take_report_file(options)
    options["plan"] = plan
    _measure(ProfilePlan, "model", subject, options, as_json=as_json, verbose=verbose, details=details, target=target)


@app.command(cls=SectionedCommand)
@with_flags(TokenizePlan, "prompt_tokens", "batch_size", "dataset", "vary", "output")
def tokenize(
    subject: Model = None,
    *,
    plan: PlanFile = None,
    details: Details = False,
    as_json: Json = False,
    verbose: Verbose = False,
    **options: Any,
) -> None:
    """Measure a tokenizer.

    By default it compares one text at a time with one batched call.

    \b
    Examples:
      tokenpace tokenize MODEL -p 20000 -b 1,2,4,8
      tokenpace tokenize --dataset prompts.txt -b 32 --set mode=batch --vary model=A,B
    """
    _measure(
        TokenizePlan, "model", subject, options | {"plan": plan}, as_json=as_json, verbose=verbose, details=details
    )


@app.command(cls=OptionalValuesCommand)
@with_flags(LoadPlan, *_LENGTHS, "concurrency", "rate", "slo", "find", "turns", "trace", "tokenizer", "output")
def load(
    subject: Annotated[str | None, typer.Argument(metavar="URL", help="The server, with or without /v1.")] = None,
    *,
    plan: PlanFile = None,
    details: Details = False,
    as_json: Json = False,
    verbose: Verbose = False,
    **options: Any,
) -> None:
    """Measure an OpenAI-compatible server, and find its capacity.

    \b
    Examples:
      tokenpace load http://127.0.0.1:8000 -p 512 -g 128 -c 1,8,64
      tokenpace load URL --rate 2,4,8 --duration 30 --slo ttft=500ms,tpot=50ms
      tokenpace load URL --turns 5 --think-time 5 --find concurrency --slo ttft.p90=1s,tpot=100ms
      tokenpace load URL --trace azure.csv --speed 1,2,4 --server-metrics
      tokenpace load --set 'launch=llama-server -m a.gguf --port {port}'
    """
    _measure(LoadPlan, "url", subject, options | {"plan": plan}, as_json=as_json, verbose=verbose, details=details)


@app.command()
@with_flags(CompareOptions)
def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The baseline's results file.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The results file to judge.")],
    *,
    format: Format = None,
    target: Target = None,
    details: Details = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Compare two results files; a gate for CI.

    Prints a table in a terminal, and Markdown when piped.

    \b
    Example:
      tokenpace compare main.jsonl branch.jsonl --fail-if-slower 5% > comment.md
    """
    from tokenpace import api

    with plain_errors():
        summary = api.compare(old, new, **options)
        usual = "table" if sys.stdout.isatty() and not target else "markdown"
        show(summary, _format(format, as_json, target, usual), target, details)
    raise typer.Exit(summary.exit_code)


@app.command()
def report(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Results files.")],
    *,
    baseline: Annotated[
        str | None, typer.Option("--baseline", metavar="NAME", help="The variant or file to compare the others with.")
    ] = None,
    format: Format = None,
    target: Target = None,
    details: Details = False,
    as_json: Json = False,
) -> None:
    """Print the figures of saved results files.

    \b
    Examples:
      tokenpace report tokenpace-results/*.jsonl
      tokenpace report run.jsonl --details --baseline float32
      tokenpace report run.jsonl --format csv -o run.csv
      tokenpace report a.jsonl b.jsonl -o report.html
    """
    from tokenpace import api

    with plain_errors():
        show(api.read(*files, baseline=baseline), _format(format, as_json, target, "table"), target, details)


@app.command()
def history(
    paths: Annotated[list[Path], typer.Argument(metavar="FILE|FOLDER...", help="Results files, or folders of them.")],
    *,
    margin: Annotated[str, typer.Option(metavar="PERCENT", help="Report no change that is smaller than this.")] = "2%",
    format: Annotated[str | None, typer.Option(metavar="NAME", help="table, markdown, json or html.")] = None,
    target: Target = None,
    details: Details = False,
    as_json: Json = False,
) -> None:
    """Find the runs at which speed or memory really changed.

    \b
    Examples:
      tokenpace history tokenpace-results/
      tokenpace history nightly/ -o history.html
    """
    from tokenpace import api
    from tokenpace.cli.history import show_history

    with plain_errors():
        show_history(api.history(paths, margin=margin), _format(format, as_json, target, "table"), target, details)


@app.command()
@with_flags(FitOptions)
def fit(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id or a folder.")],
    *,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Work out whether a model will fit, and its speed ceiling.

    It reads the model's config, and downloads no weights.

    \b
    Example:
      tokenpace fit MODEL -p 4k -g 512 -b 8 --dtype bfloat16 --memory 24GiB
    """
    from tokenpace import api
    from tokenpace.report.advice import fit_layout

    with plain_errors():
        show_answer(api.fit(model, **options), fit_layout, as_json)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Show this machine's devices, limits, engines and noise."""
    from tokenpace import api
    from tokenpace.report.advice import doctor_layout

    with plain_errors(), closing(StderrDisplay(verbose=False)) as display:
        answer = api.doctor(display)
    show_answer(answer, doctor_layout, as_json)


def _format(named: str | None, as_json: bool, target: Path | None, usual: str) -> str:
    return "json" if as_json else named or SUFFIXES.get(target.suffix.lower() if target else "", usual)


def _measure(
    kind: type[Plan],
    key: str,
    subject: str | None,
    options: dict[str, Any],
    *,
    as_json: bool,
    verbose: bool,
    details: bool,
    target: Path | None = None,
) -> None:
    from tokenpace import api

    with plain_errors(), closing(StderrDisplay(verbose)) as display:
        if subject is not None:
            if options.get(key) not in (None, subject):
                raise InputError(f"{key} is given twice")
            options[key] = subject
        try:
            summary = api.measure(kind, options, display)
            exit_code = summary.exit_code
        except api.Interrupted as interrupted:
            summary, exit_code = interrupted.summary, 130
    if not summary.path:
        return  # this is one of several ranks, and rank 0 reports
    show(summary, "json" if as_json else "table", details=details)
    path = shlex.quote(str(summary.path))
    print(f"Saved {path}", file=sys.stderr)
    if target:
        with plain_errors():
            show(summary, SUFFIXES[target.suffix.lower()], target, details)
    if not (details or as_json):
        print(f"For more: tokenpace report {path} --details", file=sys.stderr)
    if summary.path.suffix.lower() in SUFFIXES.keys() - {".json"}:
        print("That is a results file, whatever its name. `tokenpace report` makes a report of it.", file=sys.stderr)
    raise typer.Exit(exit_code)

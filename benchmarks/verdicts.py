"""How sharp and how often right verdicts are: the real command, with default flags, on SmolLM2-135M.

Targets:
  twins    decode within ±0.5%, or the floor's half-width if that is wider, in 60 s; of 20 runs, none with a false
           verdict, and `same` on decode in at least 18. With --hog, within 1.5 times the floor's.
  even     decoding 2% slower at every step: the truth inside the interval in 9 of 10, and a gate of 1% trips
  tenth    the same, with all of it on every tenth step
  random   the same on a tenth of the steps, at random: the truth inside the interval in 9 of 10
  servers  two launched servers under default `load`: one that is 6% slower trips a gate of 3%, and twins are `same`
  plain    with --gguf, a plain run takes at most 1.5 times as long as llama-bench does over the same case
"""

import argparse
import json
import multiprocessing
import random
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from math import log
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from huggingface_hub import hf_hub_download

import tokenpace
from tokenpace.results.reading import read_run
from tokenpace.stats.within_run import slowdown_by_slicing

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASE = ["--dtype", "float32", "-p", "64", "-g", "16"]
DECODE_STEPS = 15
SLOWDOWN = 0.02
RUNS = {"twins": 20, "even": 10, "tenth": 10, "random": 10}
RUNS_A_FLOOR = 5
LONGEST_HOG_SECONDS = 600
HERE = Path(__file__).parent


def hog(seed: int) -> None:
    """Keep a core busy for up to 2 s, rest for up to 4 s, and so on."""
    bursts, end = random.Random(seed), time.monotonic() + LONGEST_HOG_SECONDS
    while time.monotonic() < end and multiprocessing.parent_process().is_alive():
        until = time.monotonic() + bursts.uniform(0.2, 2)
        while time.monotonic() < until:
            pass
        time.sleep(bursts.uniform(0.5, 4))


def slowed_model(folder: Path, every: int, at_random: bool) -> Path:
    """Make a folder with the real model's weights, and code that can slow it."""
    source, target = Path(hf_hub_download(MODEL, "model.safetensors")).parent, folder / "slowed"
    target.mkdir()
    for file in source.iterdir():
        if file.name != "config.json":
            (target / file.name).symlink_to(file)
    own = {"auto_map": {"AutoModelForCausalLM": "slowed_llama.SlowedLlama"}, "slowdown": 0.0, "every": every}
    own["at_random"] = at_random
    (target / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | own))
    shutil.copy(HERE / "slowed_llama.py", target)
    return target


def arguments_for(scenario: str, scratch: Path) -> list[object]:
    if scenario == "twins":
        return [MODEL, "--vary", "env.COPY=1,2"]
    every = 1 if scenario == "even" else 10
    on_each = SLOWDOWN * (DECODE_STEPS if scenario == "tenth" else every)  # Only one of the steps is a tenth.
    model = slowed_model(scratch, every, at_random=scenario == "random")
    return [model, "--trust-remote-code", "--vary", f"load.slowdown=0,{on_each:g}", "--fail-if-slower", "1%"]


@contextmanager
def neighbour(seed: int, with_hog: bool) -> Iterator[None]:
    process = multiprocessing.Process(target=hog, args=[seed], daemon=True)
    if with_hog:
        process.start()
    yield
    if with_hog:
        process.terminate()


def timed(*words: object) -> tuple[float, str]:
    """Run a command, and return its seconds and its output. A gate's exit codes are no failure."""
    start = time.perf_counter()
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
    assert done.returncode in (0, 3, 4), done.stderr
    return time.perf_counter() - start, done.stdout


def command(*words: object) -> tuple[float, str]:
    return timed(sys.executable, "-m", "tokenpace", *words)


def measure(scenario: str, seed: int, with_hog: bool, flags: list[str], output: Path) -> None:
    """Run the command once, and save its wall time beside its results file. Now and then the floor follows it."""
    output.unlink(missing_ok=True)
    with TemporaryDirectory() as scratch, neighbour(seed, with_hog):
        seconds, _ = command(
            "run", *arguments_for(scenario, Path(scratch)), *CASE, "--seed", seed, "-o", output, *flags
        )
        if scenario == "twins" and seed % RUNS_A_FLOOR == 0:
            floor_seconds, half_width = timed(sys.executable, HERE / "floor.py", MODEL, 8, 4)
            output.with_suffix(".floor").write_text(f"±{float(half_width):.2%} in {floor_seconds:.0f} s")
    output.with_suffix(".seconds").write_text(f"{seconds:.1f}")


def slicing_cost(file: Path) -> float:
    """Return how much longer a trial takes in time slices than whole."""
    run = read_run(file)
    return median(slowdown_by_slicing(run, run.experiment.names[0], run.experiment.cases[0]) or [0])


def report(scenario: str, files: list[Path]) -> None:
    summaries = [tokenpace.read(file) for file in files]
    runs = [{one["metric"]: one for one in summary.comparisons} for summary in summaries]
    seconds = [float(file.with_suffix(".seconds").read_text()) for file in files]

    def half_width(metric: str) -> str:
        return f"±{median(log(run[metric]['speedup']['high'] / run[metric]['speedup']['low']) / 2 for run in runs):.2%}"

    print(f"{scenario}: {len(runs)} runs, a median of {median(seconds):.0f} s (at most {max(seconds):.0f})")
    print("  median intervals:", ", ".join(f"{metric} {half_width(metric)}" for metric in runs[0]))
    print(f"  judged by steps in {sum(run['decode_tps']['method'] == 'steps' for run in runs)}")
    decodes = [run["decode_tps"] for run in runs]
    truth = 1 if scenario == "twins" else 1 / (1 + SLOWDOWN)
    print(f"  the truth inside in {sum(one['speedup']['low'] <= truth <= one['speedup']['high'] for one in decodes)}")
    if scenario == "twins":
        false = sum(any(one["verdict"] in ("faster", "slower") for one in run.values()) for run in runs)
        floors = [floor.read_text() for file in files if (floor := file.with_suffix(".floor")).exists()]
        print(f"  any false verdict in {false}; decode `same` in {sum(one['verdict'] == 'same' for one in decodes)}")
        print(f"  slices slow a trial by {median(map(slicing_cost, files)):.0%}; the floor: {', '.join(floors)}")
    else:
        estimate = median(1 / one["speedup"]["value"] - 1 for one in decodes)
        print(
            f"  the gate failed in {sum(one.exit_code == 3 for one in summaries)}; the median estimate {estimate:.2%}"
        )


def servers(scratch: Path) -> None:
    for factor in (1.06, 1.0):
        server = shlex.join([sys.executable, str(HERE / "paced_server.py"), "{port}"])
        variants = [f'--variant=name={name} launch="{server} {n}"' for name, n in (("a", 1), ("b", factor))]
        seconds, _ = command("load", *variants, "--fail-if-slower", "3%", "-o", file := scratch / f"{factor}.jsonl")
        figures = tokenpace.read(file).to_dict()
        print(f"servers, {factor}x as long: the gate {figures['gate']['outcome']} in {seconds:.0f} s")
        print(f"  {figures['findings'][0]['text']}")


def plain(gguf: Path, scratch: Path) -> None:
    theirs, _ = timed("llama-bench", "-m", gguf)  # Both default to 512 tokens in and 128 out.
    ours, _ = command("run", gguf, "-o", scratch / "plain.jsonl")
    print(f"plain: {ours:.0f} s against llama-bench's {theirs:.0f} s, which is {ours / theirs:.2f} times as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    scenarios = [*RUNS, "servers", "plain"]
    parser.add_argument("--only", nargs="+", choices=scenarios, default=scenarios, help="these scenarios")
    parser.add_argument("--runs", type=int, help="of each scenario")
    parser.add_argument("--hog", action="store_true", help="run beside a bursty CPU hog")
    parser.add_argument("--gguf", type=Path, help="the model of the plain run")
    parser.add_argument("--keep", type=Path, help="a folder for the results files; runs found there are not repeated")
    options, flags = parser.parse_known_args()  # Any other flag, such as --cold-starts, goes to the command.
    with TemporaryDirectory() as scratch:
        for scenario in (one for one in options.only if one in RUNS):
            name = "-".join([scenario, "hog" if options.hog else "idle", *(flag.strip("-") for flag in flags)])
            seeds = range(options.runs or RUNS[scenario])
            files = [Path(options.keep or scratch, f"{name}-{seed}.jsonl") for seed in seeds]
            for seed, file in enumerate(files):
                if not file.with_suffix(".seconds").exists():
                    measure(scenario, seed, options.hog, flags, file)
            report(scenario, files)
        if "servers" in options.only:
            servers(Path(scratch))
        if "plain" in options.only and options.gguf:
            plain(options.gguf, Path(scratch))


if __name__ == "__main__":
    main()

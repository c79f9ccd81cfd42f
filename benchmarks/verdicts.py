"""How sharp and how often right verdicts are: the real command, with default flags, on SmolLM2-135M.

Targets:
  twins    decode and prefill within ±1.5% in the median run, in 90 s; of 20 runs, at most 1 with any false verdict,
           and `same` on decode in at least 16
  even     decoding 3% slower at every step: found in 9 of 10, with the truth inside the interval
  tenth    the same, with all of it on every tenth step
  large    135M against 360M: steps and trials agree, and it is settled in 40 s
"""

import argparse
import json
import multiprocessing
import random
import shutil
import subprocess
import sys
import time
from math import log
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from huggingface_hub import snapshot_download

import tokenpace
from tokenpace.metrics.formulas import total_s
from tokenpace.metrics.values import log_speeds
from tokenpace.results.reading import read_run
from tokenpace.stats.intervals import Figure
from tokenpace.stats.multiplicity import paired_alpha
from tokenpace.stats.speedups import paired

MODEL, LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
CASE = ["--dtype", "float32", "-p", "64", "-g", "16"]
DECODE_STEPS = 15
SLOWDOWN = 0.03
RUNS = {"twins": 20, "even": 5, "tenth": 5, "large": 3}
LONGEST_HOG_SECONDS = 600


def hog(seed: int) -> None:
    """Keep a core busy for up to 2 s, rest for up to 4 s, and so on."""
    bursts, end = random.Random(seed), time.monotonic() + LONGEST_HOG_SECONDS
    while time.monotonic() < end and multiprocessing.parent_process().is_alive():
        until = time.monotonic() + bursts.uniform(0.2, 2)
        while time.monotonic() < until:
            pass
        time.sleep(bursts.uniform(0.5, 4))


def slowed_model(folder: Path, every: int) -> Path:
    """Make a folder with the real model's weights, and code that can slow it."""
    source, target = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])), folder / "slowed"
    target.mkdir()
    for file in source.iterdir():
        if file.name != "config.json":
            (target / file.name).symlink_to(file)
    own = {"auto_map": {"AutoModelForCausalLM": "slowed_llama.SlowedLlama"}, "slowdown": 0.0, "every": every}
    (target / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | own))
    shutil.copy(Path(__file__).with_name("slowed_llama.py"), target)
    return target


def arguments_for(scenario: str, scratch: Path) -> list[object]:
    if scenario == "twins":
        return [MODEL, "--vary", "env.COPY=1,2"]
    if scenario == "large":
        return ["--vary", f"model={MODEL},{LARGER}"]
    every = 10 if scenario == "tenth" else 1
    on_each = SLOWDOWN * DECODE_STEPS / (DECODE_STEPS // every)
    return [slowed_model(scratch, every), "--trust-remote-code", "--vary", f"load.slowdown=0,{on_each:g}"]


def measure(scenario: str, seed: int, with_hog: bool, flags: list[str], output: Path) -> None:
    """Run the command once, and save its wall time beside its results file."""
    output.unlink(missing_ok=True)
    neighbour = multiprocessing.Process(target=hog, args=[seed], daemon=True)
    with TemporaryDirectory() as scratch:
        words = ["run", *arguments_for(scenario, Path(scratch)), *CASE, "--seed", seed, "-o", output, *flags]
        if with_hog:
            neighbour.start()
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "tokenpace", *map(str, words)], capture_output=True, check=True)
    output.with_suffix(".seconds").write_text(f"{time.perf_counter() - start:.1f}")
    if with_hog:
        neighbour.terminate()


def by_whole_trials(file: Path) -> Figure:
    """The decode speedup that a run's whole trials give."""
    run = read_run(file)
    speeds = [log_speeds("decode_tps", run.trials(name, run.experiment.cases[0])) for name in run.experiment.names]
    return paired(*speeds, paired_alpha(run.experiment)).overall.figure()


def hand_over_ms(file: Path) -> float:
    """How much longer a turn takes than the same work does in a whole trial."""
    run = read_run(file)
    trials = [one for one in run.all_trials(run.experiment.names[:1], run.experiment.cases[0]) if not one.prefill_only]
    whole = median(total_s(trial) for trial in trials if not trial.turns)
    return 1000 * median((total_s(trial) - whole) / len(trial.turns) for trial in trials if trial.turns)


def interval(speedup: Figure) -> str:
    return "{value:.3f} ({low:.3f}-{high:.3f})".format(**speedup) if speedup["low"] else f"{speedup['value']:.3f}"


def report(scenario: str, files: list[Path]) -> None:
    runs = [{one["metric"]: one for one in tokenpace.read(file).comparisons} for file in files]
    seconds = [float(file.with_suffix(".seconds").read_text()) for file in files]

    def reach(metric: str) -> str:
        return f"±{median(log(run[metric]['speedup']['high'] / run[metric]['speedup']['low']) / 2 for run in runs):.2%}"

    print(f"{scenario}: {len(runs)} runs, a median of {median(seconds):.0f} s (at most {max(seconds):.0f})")
    print("  median intervals:", ", ".join(f"{metric} {reach(metric)}" for metric in runs[0]))
    print(f"  judged by steps in {sum(run['decode_tps']['method'] == 'steps' for run in runs)}")
    decodes = [run["decode_tps"] for run in runs]
    if scenario == "twins":
        false = sum(any(one["verdict"] in ("faster", "slower") for one in run.values()) for run in runs)
        print(f"  a hand-over costs {median(map(hand_over_ms, files)):.1f} ms")
        print(f"  any false verdict in {false}; decode `same` in {sum(one['verdict'] == 'same' for one in decodes)}")
    elif scenario == "large":
        for file, one in zip(files, decodes, strict=True):
            print(f"  decode: {interval(one['speedup'])}; by whole trials alone {interval(by_whole_trials(file))}")
    else:
        inside = [one["speedup"]["low"] <= 1 / (1 + SLOWDOWN) <= one["speedup"]["high"] for one in decodes]
        found = [one["verdict"] == "slower" for one in decodes]
        estimate = median(1 / one["speedup"]["value"] - 1 for one in decodes)
        print(f"  found in {sum(found)}; the truth inside in {sum(inside)}; the median estimate {estimate:.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS), help="these scenarios")
    parser.add_argument("--runs", type=int, help="of each scenario")
    parser.add_argument("--hog", action="store_true", help="run beside a bursty CPU hog")
    parser.add_argument("--keep", type=Path, help="a folder for the results files; runs found there are not repeated")
    options, flags = parser.parse_known_args()  # Any other flag, such as --cold-starts, goes to the command.
    with TemporaryDirectory() as scratch:
        for scenario in options.only:
            name = "-".join([scenario, "hog" if options.hog else "idle", *(flag.strip("-") for flag in flags)])
            seeds = range(options.runs or RUNS[scenario])
            files = [Path(options.keep or scratch, f"{name}-{seed}.jsonl") for seed in seeds]
            for seed, file in enumerate(files):
                if not file.with_suffix(".seconds").exists():
                    measure(scenario, seed, options.hog, flags, file)
            report(scenario, files)


if __name__ == "__main__":
    main()

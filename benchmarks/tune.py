"""How good and how quick `tokenpace tune` is on SmolLM2-135M, against measuring every candidate.

The sweep is the ordinary way to the same answer: `tokenpace run --quality` on all of tune's candidates, in groups that
fit in memory, each group with the baseline as its common reference.

Targets:
  choice   tune's best is within 5% of the sweep's
  time     tune takes at most a third of the sweep's time
  recipe   run as printed, it gives the promised speed, within the machine's drift (30%)
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import tokenpace
from tokenpace.engines.llama_cpp import levels
from tokenpace.quoting import for_shell
from tokenpace.results.reading import read_run
from tokenpace.tuning.options import DEFAULT_MAX_KL

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE_TRIALS = 7
LONGEST_START_SECONDS = 120
# Added to a printed script. It times the script's own model with the script's own options.
TIMING = {
    "transformers": (
        "def generate(ids):\n"
        "    ids = torch.tensor([ids], device=model.device)\n"
        "    model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), eos_token_id=None, **options)\n"
    ),
    "mlx": (
        "def generate(ids):\n    list(mlx_lm.generate.__globals__['generate_step'](mx.array(ids), model, **options))\n"
    ),
}
TIMING_LOOP = """
import json, time
seconds = []
for ids in {prompts}:
    start = time.perf_counter()
    generate(ids)
    seconds.append(time.perf_counter() - start)
print(json.dumps(seconds))
"""


class Paused(Exception):
    """--stop-after has passed."""


def timed(words: list[Any], output: Path, deadline: float) -> float:
    """Run a tokenpace command, unless its results are kept, and return its wall time."""
    if not (clock := output.with_suffix(".seconds")).exists():
        if time.monotonic() > deadline:
            raise Paused
        output.unlink(missing_ok=True)
        command, start = [sys.executable, "-m", "tokenpace", *map(str, words), "-o", str(output)], time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode not in (0, 1):
            sys.exit(done.stderr)
        clock.write_text(f"{time.perf_counter() - start:.1f}")
    return float(clock.read_text())


def as_variant(candidate: dict[str, Any]) -> str:
    settings = {"name": candidate["name"]} | candidate["settings"]
    return " ".join(for_shell(f"{key}={value}") for key, value in settings.items())


def make_levels(file: Path) -> float:
    """Make the GGUF files that tune had no need of, and return what making all of them would have taken."""
    clock = file.with_name("levels.seconds")
    if not clock.exists():
        start = time.perf_counter()
        for level in read_run(file).experiment.options["levels"]:
            levels.make(levels.Level(**level), levels.QUANTIZER, LONGEST_START_SECONDS)
        clock.write_text(f"{time.perf_counter() - start:.1f}")
    return float(clock.read_text())


def sweep(
    tuning: dict[str, Any], options: argparse.Namespace, folder: Path, deadline: float
) -> tuple[dict[str, float], float]:
    """Return the speedup of each candidate that is within the limit on quality, and the time that it all took."""
    baseline = next(one for one in tuning["candidates"] if one["name"] == tuning["baseline"])
    others = sorted((one for one in tuning["candidates"] if one is not baseline), key=lambda one: one["name"])
    speedups, seconds = {baseline["name"]: 1.0}, 0.0
    for number, start in enumerate(range(0, len(others), options.group)):
        group, file = [baseline, *others[start : start + options.group]], folder / f"sweep-{number}.jsonl"
        variants = [word for one in group for word in ("--variant", as_variant(one))]
        limits = ["--max-time", options.sweep_time * len(group), "--timeout", options.timeout, "--no-limits"]
        seconds += timed(["run", *case(options), *variants, *limits, "--quality"], file, deadline)
        figures = tokenpace.read(file).to_dict()
        good = {one["variant"] for one in figures["quality"] if one["tokens"] and one["kl"]["value"] <= options.max_kl}
        own = (one for one in figures["comparisons"] if one["metric"] == "output_tps" and one["variant"] in good)
        speedups |= {one["variant"]: one["speedup"]["value"] for one in own}
    return speedups, seconds


def case(options: argparse.Namespace) -> list[Any]:
    return ["-p", options.p, "-g", options.g]


def recipe_speed(tuning: dict[str, Any], options: argparse.Namespace) -> float:
    """The output speed of the recipe as it was printed, on fresh random prompts. The first is a warm-up."""
    random = Random(0)
    prompts = [[random.randrange(100, 40_000) for _ in range(options.p)] for _ in range(1 + RECIPE_TRIALS)]
    engine = tuning["settings"]["engine"]
    if engine == "llama.cpp":
        seconds = server_seconds(tuning["recipe"], prompts, options.g)
    else:
        script = f"{tuning['recipe']}\n{TIMING[engine]}{TIMING_LOOP.format(prompts=prompts)}"
        done = subprocess.run([sys.executable, "-"], input=script, capture_output=True, text=True, check=True)
        seconds = json.loads(done.stdout.splitlines()[-1])
    return options.g / median(seconds[1:])


def server_seconds(recipe: str, prompts: list[list[int]], tokens: int) -> list[float]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    place = os.environ | {"LLAMA_ARG_HOST": "127.0.0.1", "LLAMA_ARG_PORT": str(port)}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    url, opener, seconds = f"http://127.0.0.1:{port}", build_opener(ProxyHandler({})), []
    with subprocess.Popen(["bash", "-c", recipe], env=place, start_new_session=True, **quiet) as server:
        try:
            for _ in range(10 * LONGEST_START_SECONDS):
                with suppress(OSError), opener.open(f"{url}/health"):
                    break
                time.sleep(0.1)
            for prompt in prompts:
                body = {"prompt": prompt, "n_predict": tokens, "ignore_eos": True, "temperature": 0}
                start = time.perf_counter()
                with opener.open(Request(f"{url}/completion", json.dumps(body).encode())) as answer:
                    assert json.load(answer)["tokens_predicted"] == tokens
                seconds.append(time.perf_counter() - start)
        finally:
            os.killpg(server.pid, signal.SIGTERM)
    return seconds


def compare(options: argparse.Namespace, flags: list[str], folder: Path) -> None:
    deadline, file = time.monotonic() + options.stop_after, folder / "tune.jsonl"
    limits = ["--max-kl", options.max_kl, "--budget", options.budget, "--gguf-folder", folder / "models"]
    seconds = timed(["tune", options.model, *case(options), *limits, *flags], file, deadline)
    figures = tokenpace.read(file).to_dict()
    tuning, best = figures["tuning"], figures["tuning"]["best"]
    tried = sum(one["outcome"] != "untried" for one in tuning["candidates"])
    print(f"tune: {best}, in {seconds:.0f} s, having tried {tried} of {len(tuning['candidates'])} candidates")
    if tuning["speedup"] and tuning["speedup"]["low"]:
        print("  its speedup: {value:.2f} ({low:.2f}-{high:.2f})".format(**tuning["speedup"]))

    if not (kept := folder / "recipe.speed").exists():  # straight after the tune, as the machine drifts
        kept.write_text(f"{recipe_speed(tuning, options):.3f}")
    promised = next(row for row in figures["rows"] if row["variant"] == best)["metrics"]["output_tps"]["value"]
    speed = float(kept.read_text())
    print(f"recipe: {speed:.1f} tok/s, against {promised:.1f} promised ({speed / promised - 1:+.0%}; target 30%)")

    making = make_levels(file)
    speedups, sweep_seconds = sweep(tuning, options, folder, deadline)
    fastest = max(speedups, key=speedups.__getitem__)
    print(f"sweep: {fastest}, at {speedups[fastest]:.2f}, in {sweep_seconds + making:.0f} s")
    print(f"time: {seconds / (sweep_seconds + making):.0%} of the sweep's (target 33%)")
    if best not in speedups:
        print("choice: the sweep did not find tune's best within the limit on quality")
        return
    print(f"choice: {1 - speedups[best] / speedups[fastest]:.1%} below the sweep's best, by the sweep (target 5%)")
    if best != fastest:  # The sweep's winner has had its luck too, so the two meet afresh.
        pair = [one for name in (fastest, best) for one in tuning["candidates"] if one["name"] == name]
        variants = [word for one in pair for word in ("--variant", as_variant(one))]
        timed(["run", *case(options), *variants, "--max-time", 30, "--no-limits"], folder / "pair.jsonl", deadline)
        (one,) = (one for one in tokenpace.read(folder / "pair.jsonl").comparisons if one["metric"] == "output_tps")
        print("  afresh, it is {value:.3f} times as fast ({low:.3f}-{high:.3f})".format(**one["speedup"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="or its GGUF file, for llama.cpp's candidates")
    parser.add_argument("-p", type=int, default=512, help="prompt tokens")
    parser.add_argument("-g", type=int, default=128, help="generated tokens")
    parser.add_argument("--budget", type=float, default=600, help="tune's, in seconds")
    parser.add_argument("--max-kl", type=float, default=DEFAULT_MAX_KL)
    parser.add_argument("--group", type=int, default=5, help="candidates in each run of the sweep")
    parser.add_argument("--sweep-time", type=float, default=30, help="seconds of trials for each variant of the sweep")
    parser.add_argument("--timeout", type=float, default=120, help="after which the sweep gives a batch up")
    parser.add_argument("--keep", type=Path, help="a folder for the results files; runs found there are not repeated")
    parser.add_argument("--stop-after", type=float, default=float("inf"), help="start no run after so many seconds")
    options, flags = parser.parse_known_args()  # Any other flag, such as --vary, goes to tune.
    with TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        try:
            compare(options, flags, folder)
        except Paused:
            print("Stopped. Repeat the command, with the same --keep, to go on.")


if __name__ == "__main__":
    main()

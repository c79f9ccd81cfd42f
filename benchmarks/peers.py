"""tokenpace's MLX and llama.cpp engines beside those projects' own benchmarks, trial by trial in alternation.

Targets: within 3% of mlx_lm.benchmark once its N/(N-1) is taken out, and within 10% of llama-bench at the same depth.
"""

import argparse
import json
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tokenpace.engines.llama_cpp.cores import performance_cores
from tokenpace.metrics.values import of_trial
from tokenpace.results.reading import read_run
from tokenpace.stats.intervals import figure

Speeds = dict[str, float]
SETTLE_SECONDS = 0.5  # MLX is still computing one more token when it reports


def sizes(options: argparse.Namespace) -> list[str]:
    """The commands run on, and are stopped in the delay before each trial until their turn comes."""
    return ["-p", options.prompt, "-g", options.generation, "-n", str(options.pairs + 1), "--delay", "1"]


def ours(options: argparse.Namespace, output: Path) -> Iterator[Speeds]:
    command = [sys.executable, "-m", "tokenpace", "run", options.model, "--engine", options.engine, *sizes(options)]
    with subprocess.Popen([*command, "-o", output], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            for done in range(options.pairs):
                while not output.exists() or output.read_bytes().count(b'"type":"trial"') <= done:
                    assert process.poll() is None, "tokenpace failed"
                    time.sleep(0.3)
                process.send_signal(signal.SIGSTOP)
                run = read_run(output)
                trial = run.trials("default", run.experiment.cases[0])[done]
                yield {metric: of_trial(metric, trial) for metric in ("prefill_tps", "decode_tps")}
                process.send_signal(signal.SIGCONT)
        finally:
            process.kill()


def mlx_lm_benchmark(options: argparse.Namespace) -> Iterator[Speeds]:
    command = [sys.executable, "-u", "-m", "mlx_lm", "benchmark", "--model", options.model, *sizes(options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            for line in process.stdout:
                if found := re.match(r"Trial.*prompt_tps=([\d.]+), generation_tps=([\d.]+)", line):
                    time.sleep(SETTLE_SECONDS)
                    process.send_signal(signal.SIGSTOP)
                    tokens = int(options.generation)
                    yield {"prefill_tps": float(found[1]), "decode_tps": float(found[2]) * (tokens - 1) / tokens}
                    process.send_signal(signal.SIGCONT)
        finally:
            process.kill()


def llama_bench(options: argparse.Namespace) -> Iterator[Speeds]:
    def speed(*test: str) -> float:
        command = [
            "llama-bench",
            "-m",
            options.model,
            "-t",
            str(performance_cores()),
            "-fa",
            "1",
            "-r",
            "1",
            "-o",
            "json",
        ]
        return json.loads(subprocess.run([*command, *test], capture_output=True, check=True).stdout)[0]["avg_ts"]

    while True:
        prefill = speed("-p", options.prompt, "-n", "0")
        yield {"prefill_tps": prefill, "decode_tps": speed("-p", "0", "-n", options.generation, "-d", options.prompt)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["mlx", "llama.cpp"])
    parser.add_argument("model")
    parser.add_argument("-p", "--prompt", default="128")
    parser.add_argument("-g", "--generation", default="32")
    parser.add_argument("--pairs", type=int, default=20)
    options = parser.parse_args()
    peer = (mlx_lm_benchmark if options.engine == "mlx" else llama_bench)(options)
    with TemporaryDirectory() as scratch, closing(ours(options, Path(scratch, "run.jsonl"))) as own, closing(peer):
        pairs = list(zip(own, peer, strict=False))
    for metric in pairs[0][0]:
        ratio = figure([one[metric] / other[metric] for one, other in pairs])
        speeds = " and ".join(f"{median(pair[side][metric] for pair in pairs):.1f}" for side in (0, 1))
        print("{}, {} tok/s; tokenpace / peer: {value:.3f} ({low:.3f}-{high:.3f})".format(metric, speeds, **ratio))

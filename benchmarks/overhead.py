"""tokenpace beside a bare `generate` loop.

Targets: speeds within 2%, the whole command at most 1.2 times as long, and the parent under 150 MB.
"""

import argparse
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import bare
import psutil

from tokenpace.metrics.values import of_trial
from tokenpace.results.reading import read_run
from tokenpace.stats.intervals import figure

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
REST_SECONDS = 0.6


def command(output: Path, trials: int) -> list[str]:
    sizes = ["-p", str(bare.PROMPT), "-g", str(bare.GENERATION), "-n", str(trials)]
    return [sys.executable, "-m", "tokenpace", "run", bare.MODEL, "--dtype", "float32", *sizes, "-o", str(output)]


def speeds(folder: Path, pairs: int) -> None:
    """The real command is stopped in each --delay, for a bare trial. Both kinds of trial follow the same rest."""
    loop, output, theirs, parent_bytes = bare.Bare(), folder / "speeds.jsonl", [], 0
    loop.trial()
    with subprocess.Popen([*command(output, pairs + 1), "--delay", str(REST_SECONDS)], **QUIET) as process:
        while len(theirs) < pairs and process.poll() is None:
            time.sleep(0.2)
            if output.exists() and output.read_bytes().count(b'"type":"trial"') > len(theirs):
                process.send_signal(signal.SIGSTOP)
                try:
                    parent_bytes = max(parent_bytes, psutil.Process(process.pid).memory_info().rss)
                    time.sleep(REST_SECONDS)
                    theirs.append(loop.trial())
                    time.sleep(REST_SECONDS)
                finally:
                    process.send_signal(signal.SIGCONT)
    run = read_run(output)
    ours = run.trials("default", run.experiment.cases[0])
    for metric in theirs[0]:
        ratio = figure([of_trial(metric, one) / other[metric] for one, other in zip(ours, theirs, strict=False)])
        print("{}, tokenpace / bare: {value:.3f} ({low:.3f}-{high:.3f})".format(metric, **ratio))
    print(f"the parent's resident memory: {parent_bytes / 1e6:.0f} MB")


def whole_commands(folder: Path, runs: int, trials: int = 5) -> None:
    ratios = []
    for number in range(runs):
        commands = {
            "ours": command(folder / f"{number}.jsonl", trials),
            "bare": [sys.executable, bare.__file__, str(trials)],
        }
        seconds = {}
        for name in sorted(commands, reverse=number % 2 == 1):
            start = time.perf_counter()
            subprocess.run(commands[name], check=True, **QUIET)
            seconds[name] = time.perf_counter() - start
        ratios.append(seconds["ours"] / seconds["bare"])
    print(f"the whole command, tokenpace / bare: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=60)
    parser.add_argument("--runs", type=int, default=6)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        speeds(Path(scratch), arguments.pairs)
        whole_commands(Path(scratch), arguments.runs)

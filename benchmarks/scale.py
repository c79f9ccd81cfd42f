"""The time and memory of a sweep, a data set and a results file, at a usual size and at ten times that.

Target: neither grows faster than the job. The engine is the tests' scripted one, so only tokenpace's own work shows.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

VARIABLES = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1] / "tests/plugin")}


def cost(*arguments: object) -> tuple[float, float]:
    """Seconds, and the peak megabytes of the largest process (on Linux)."""
    start, quiet = time.perf_counter(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, "-m", "tokenpace", *map(str, arguments)], env=VARIABLES, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def costs(factor: int, folder: Path) -> dict[str, tuple[float, float]]:
    run, sweep, big, prompts = ["run", "--engine", "scripted"], *(folder / f"{n}{factor}.jsonl" for n in "abc")
    lengths = ",".join(str(16 + number) for number in range(20 * factor))
    prompts.write_text("".join(json.dumps(f"What is {n} times {n}? " * 8) + "\n" for n in range(2000 * factor)))
    cost(*run, "-p", 8, "-g", 1000, "-b", 100, "-n", 10 * factor, "-o", big)
    return {
        "a sweep of 20 cases and two variants": cost(*run, "-p", lengths, "-n", 6, "--vary", "model=a,b", "-o", sweep),
        "its HTML report": cost("report", sweep, "-o", folder / "sweep.html"),
        "a data set of 2,000 rows": cost(
            *run, "--dataset", prompts, "-g", 32, "-b", 8, "-n", 2, "-o", folder / str(factor)
        ),
        "the HTML report of a million tokens": cost("report", big, "-o", folder / "big.html"),
    }


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        usual, tenfold = costs(1, Path(scratch)), costs(10, Path(scratch))
    for name, (seconds, megabytes) in usual.items():
        slower, larger = tenfold[name][0] / seconds, tenfold[name][1] / megabytes
        print(f"| {name} | {seconds:.1f} s, {megabytes:.0f} MB | {slower:.1f}x | {larger:.1f}x |")

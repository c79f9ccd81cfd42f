"""How often `tokenpace history` is wrong, and how long it takes.

Targets: a flat history of 50 runs shows a change at most once in 20; a step of three times the drift is placed within
one run; 1,000 files take under 10 s. Give `errors` or `time` to run only that part.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from nightly import save_night
from series import NOISES, false_alarms, well_placed

from tokenpace.records import Case

FILES = 1000
SIZES = {
    "one row, 20 trials": {"cases": [Case(512, 128, 1)], "trials": 20},
    "8 rows, 10 trials each": {
        "cases": [Case(prompt, 128, 1) for prompt in (128, 512, 2048, 8192)],
        "variants": {name: {"dtype": name} for name in ("float32", "bfloat16")},
        "trials": 10,
    },
}


def errors() -> None:
    print("| noise | false alarms: 1 figure | 4 figures | placed: 1 figure | 1 of 4 figures |")
    for noise in NOISES:
        alarms = (false_alarms(noise, figures, histories=300) for figures in (1, 4))
        placed = (well_placed(noise, figures, histories=100) for figures in (1, 4))
        cells = [*(f"{share:.1%}" for share in alarms), *(f"{share:.0%}" for share in placed)]
        print(f"| {noise.__name__} | {' | '.join(cells)} |", flush=True)


def timing() -> None:
    for name, options in SIZES.items():
        with TemporaryDirectory() as folder:
            files = [save_night(n, 100 if n <= 600 else 90, folder=folder, **options) for n in range(1, FILES + 1)]
            start, used = time.perf_counter(), sum(os.times()[2:4])
            output = subprocess.check_output([sys.executable, "-m", "tokenpace", "history", folder, "--json"])
            took = f"{time.perf_counter() - start:.1f} s | {sum(os.times()[2:4]) - used:.1f} s of CPU"
            megabytes = sum(file.stat().st_size for file in files) / 1e6
        found = sorted({change["run"] for change in json.loads(output)["changes"]})
        print(f"| {name} | {megabytes:.0f} MB | {took} | a step at run 601 was found at {found} |", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["errors", "time"]:
        {"errors": errors, "time": timing}[part]()

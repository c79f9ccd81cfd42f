"""How much two identical workers differ in speed, loaded one after the other and never restarted.

The result is `PROCESS_DEVIATION` in stats/speedups.py.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from small_model import small_model

import tokenpace
from tokenpace.metrics.table import judged
from tokenpace.metrics.values import values
from tokenpace.results.reading import read_run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=6)
    parser.add_argument("--trials", type=int, default=120)
    arguments = parser.parse_args()
    halves = defaultdict(list)
    for _ in range(arguments.runs):
        with TemporaryDirectory() as folder:
            options = {"variant": ["name=A", "name=B"], "num_trials": arguments.trials, "rounds": 1}
            summary = tokenpace.run(**small_model(Path(folder)), **options, output=Path(folder, "run.jsonl"))
            run = read_run(summary.path)
        for metric in (one.name for one in judged("run", None)):
            first, second = np.log([values(metric, run.trials(name, run.experiment.cases[0])) for name in "AB"])
            halves[metric].append([np.median(half) for half in np.array_split(second - first, 2)])
    for metric, ratios in halves.items():
        # Trial noise is independent between a run's halves, so their product keeps only what persists.
        deviation = max(0.0, np.mean(np.prod(ratios, axis=1)) / 2) ** 0.5
        print(f"{metric}: {deviation:.1%} a process; the second to load was {np.mean(ratios):+.1%} faster")


if __name__ == "__main__":
    main()

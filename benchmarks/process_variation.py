"""How much identical worker processes differ in speed, once drift and trial noise are taken out.

The result is `PROCESS_DEVIATION` in analysis/speedups.py.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from small_model import small_model

import tokenpace
from tokenpace.analysis.samples import Samples
from tokenpace.results import read_run


def spread_of_medians(speeds: np.ndarray) -> float:
    """The variance between processes (rows), after each moment's (column's) level is removed."""
    return float(np.median(speeds - np.median(speeds, axis=0), axis=1).var(ddof=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: a small random model")
    parser.add_argument("--processes", type=int, default=8)
    parser.add_argument("--trials", type=int, default=100)
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        real = {"model": arguments.model, "dtype": "float32", "prompt_tokens": 32, "generation_tokens": 6}
        summary = tokenpace.run(
            **real if arguments.model else small_model(Path(folder)),
            vary={"env.COPY": list(range(arguments.processes))},
            num_trials=arguments.trials,
            output=Path(folder, "run.jsonl"),
        )
        samples = Samples(read_run(summary.path))
    header, random = samples.run.header, np.random.default_rng(0)
    for metric in samples.metrics.judged:
        speeds = np.log([samples.values(variant.name, header.cases[0], metric) for variant in header.variants])
        # Shuffling the processes at each moment leaves what trial noise alone would give.
        by_chance = np.mean([spread_of_medians(random.permuted(speeds, axis=0)) for _ in range(500)])
        deviation = max(0.0, spread_of_medians(speeds) - by_chance) ** 0.5
        print(f"{metric}: {deviation:.2%} between processes (trial noise alone would show {by_chance**0.5:.2%})")


if __name__ == "__main__":
    main()

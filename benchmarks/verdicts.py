"""How often verdicts are right on real workers, beside five trials of A and then five of B.

Targets: at most 1 false verdict in 20 runs of identical variants, and a 5% slowdown found in 9 of 10.
"""

import argparse
import multiprocessing
import random
import time
from collections import Counter
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from quick_workers import quick_python
from small_model import small_model

import tokenpace
from tokenpace.metrics.table import judged
from tokenpace.metrics.values import values
from tokenpace.results.reading import read_run

MARGIN = 1.02
LONGEST_HOG_SECONDS = 3 * 3600


def hog() -> None:
    """Keeps a core busy for up to 2 s, rests for up to 4 s, and so on."""
    bursts, end = random.Random(0), time.monotonic() + LONGEST_HOG_SECONDS
    while time.monotonic() < end and multiprocessing.parent_process().is_alive():
        until = time.monotonic() + bursts.uniform(0.2, 2)
        while time.monotonic() < until:
            pass
        time.sleep(bursts.uniform(0.5, 4))


def measured(options: dict) -> tokenpace.Summary:
    output = options["output"]
    if output.exists() and read_run(output).finished:
        return tokenpace.read(output)
    output.unlink(missing_ok=True)
    return tokenpace.run(**options)


def interleaved(options: dict) -> dict[str, str]:
    return {one["metric"]: one["verdict"] for one in measured(options).comparisons}


def one_after_the_other(options: dict) -> dict[str, str]:
    """What a one-off script does: compares two means, and believes a difference past the margin."""
    run = read_run(measured(options | {"workers": "alternate", "rounds": 1, "num_trials": 5}).path)
    case, verdicts = run.experiment.cases[0], {}
    for metric in (one.name for one in judged("run", None)):
        ratio = mean(values(metric, run.trials("B", case))) / mean(values(metric, run.trials("A", case)))
        verdicts[metric] = "faster" if ratio > MARGIN else "slower" if ratio < 1 / MARGIN else "same"
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hog", action="store_true", help="run beside a bursty CPU hog")
    parser.add_argument(
        "--keep", type=Path, help="a folder for the results files; runs finished there are not repeated"
    )
    parser.add_argument("--slowed", type=int, default=10, help="runs with a slowdown, of up to 60 s of trials")
    parser.add_argument("--identical", type=int, default=20, help="runs of identical variants, of up to 12 s")
    parser.add_argument("--cold", action="store_true", help="start each worker afresh, which takes twice as long")
    arguments = parser.parse_args()
    if arguments.hog:
        multiprocessing.Process(target=hog, daemon=True).start()
    with TemporaryDirectory() as folder:
        model = small_model(Path(folder))
        if not arguments.cold:
            model["set"] = {"python": quick_python(Path(folder))}
        for slowdown, runs, seconds in ((0.05, arguments.slowed, 60), (0.0, arguments.identical, 12)):
            variants = [{"name": "A"}, {"name": "B", "load.slowdown": slowdown}]
            hits: Counter[str] = Counter()
            for seed in range(runs):
                for method in (interleaved, one_after_the_other):
                    output = Path(arguments.keep or folder, f"{method.__name__}-{slowdown}-{seed}.jsonl")
                    verdicts = method(
                        model | {"variant": variants, "seed": seed, "max_time": seconds, "output": output}
                    )
                    said = {"faster", "slower"} & set(verdicts.values())
                    hits[method.__name__] += verdicts["decode_tps"] == "slower" if slowdown else bool(said)
            what = "found decoding 5% slower" if slowdown else "gave any false verdict"
            for name, count in hits.items():
                print(f"{name}: {what} in {count} of {runs} runs", flush=True)


if __name__ == "__main__":
    main()

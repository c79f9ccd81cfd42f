"""A model object against the same model in a worker, and against copies of itself.

Target: the object reads within 3% of the worker. The two take whole trials in turn, so the trials are short and many.
The copies show how much identical objects differ, which no interval of theirs covers.
"""

import argparse
from copy import deepcopy
from math import log, sqrt
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import tokenpace
from tokenpace.summary.sentences import ratio

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def speedups(variants: list[dict[str, Any]], **options: Any) -> list[Any]:
    with TemporaryDirectory() as scratch:
        return tokenpace.run(variant=variants, output=Path(scratch, "run.jsonl"), no_limits=True, **options).comparisons


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=120, help="of an object's trial and a worker's")
    parser.add_argument("--copies", type=int, default=4)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    both = [{"name": "worker", "model": MODEL, "dtype": "float32"}, {"name": "object", "model": model}]
    for one in speedups(both, prompt_tokens=16, generation_tokens=4, num_trials=options.pairs):
        print(f"object / worker, {one['metric']}: {ratio(one['speedup'])}")

    copies = [{"name": str(number), "model": deepcopy(model)} for number in range(options.copies)]
    found = [one for one in speedups(copies, prompt_tokens=16, generation_tokens=16) if one["metric"] == "decode_tps"]
    print("copies / the first, decode:", ", ".join(f"{ratio(one['speedup'])} {one['verdict']}" for one in found))
    logs = [0.0, *(log(one["speedup"]["value"]) for one in found)]
    deviation = sqrt(sum((one - fmean(logs)) ** 2 for one in logs) / (len(logs) - 1))
    print(f"a copy's deviation, with the noise of measuring it: {deviation:.2%}")


if __name__ == "__main__":
    main()

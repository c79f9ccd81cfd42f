"""How sharp a comparison of identical variants can be on this machine, with as little around it as possible.

Two forked workers run the same `generate` call, and one is stopped while the other makes a token. Each round has new
workers, and gives the median log ratio of its decode steps. It prints the half-width of a 95% Student's interval over
those, as a share. Its arguments are the model, the number of rounds, and the seconds of trials in each.
"""

import os

os.environ["OMP_PROC_BIND"] = "true"  # Both workers' threads then use the same cores in the same way.

import multiprocessing
import signal
import sys
from itertools import count
from multiprocessing.connection import Connection
from time import perf_counter

import numpy as np
import torch
from scipy import stats
from transformers import LlamaForCausalLM

PROMPT_TOKENS, NEW_TOKENS = 64, 16


class Reporter:
    """A streamer that sends each step's seconds to the parent, and waits to be told to go on."""

    def __init__(self, parent: Connection) -> None:
        self.parent, self.began = parent, perf_counter()

    def put(self, _: object) -> None:
        self.parent.send(perf_counter() - self.began)
        self.parent.recv()
        self.began = perf_counter()

    def end(self) -> None:
        pass


def work(model_name: str, parent: Connection) -> None:
    model = LlamaForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    parent.send(None)
    parent.recv()
    for seed in count():
        ids = torch.randint(100, 40_000, (1, PROMPT_TOKENS), generator=torch.Generator().manual_seed(seed))
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=Reporter(parent), **options)


def one_round(model_name: str, number: int, seconds: float) -> float:
    """Return the median log ratio of two new workers' decode steps."""
    pipes = [multiprocessing.Pipe() for _ in range(2)]
    workers = [multiprocessing.get_context("fork").Process(target=work, args=(model_name, end)) for _, end in pipes]
    for worker in workers[:: -1 if number % 2 else 1]:
        worker.start()
    for pipe, _ in pipes:
        pipe.recv()

    def trial(first: int) -> np.ndarray:
        steps = np.zeros((1 + NEW_TOKENS, 2))  # The streamer gets the prompt first, and the next report is of prefill.
        for step in steps:
            for side in (first, 1 - first):
                os.kill(workers[side].pid, signal.SIGCONT)
                pipes[side][0].send(None)
                step[side] = pipes[side][0].recv()
                os.kill(workers[side].pid, signal.SIGSTOP)
        return np.log(steps[2:, 0] / steps[2:, 1])

    trial(0)  # a warm-up
    ratios, end = [], perf_counter() + seconds
    while perf_counter() < end:
        ratios.append(trial((number + len(ratios)) % 2))
    for worker in workers:
        worker.kill()
        worker.join()
    return float(np.median(ratios))


if __name__ == "__main__":
    rounds = int(sys.argv[2])
    medians = [one_round(sys.argv[1], number, float(sys.argv[3])) for number in range(rounds)]
    print(stats.t.ppf(0.975, rounds - 1) * stats.sem(medians))

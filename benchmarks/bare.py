"""The script that tokenpace replaces: a bare `generate` loop. Its argument is the number of trials."""

import sys
from time import perf_counter

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, GENERATION = 128, 16


class Ticks(list):
    def put(self, _: object) -> None:
        self.append(perf_counter())

    def end(self) -> None:
        pass


class Bare:
    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def trial(self) -> dict[str, float]:
        ids, ticks = torch.randint(100, len(self.tokenizer), (1, PROMPT)), Ticks()
        options = {"max_new_tokens": GENERATION, "do_sample": False, "eos_token_id": None}
        start = perf_counter()
        self.model.generate(ids, attention_mask=torch.ones_like(ids), streamer=ticks, **options)
        return {"prefill_tps": PROMPT / (ticks[1] - start), "decode_tps": (GENERATION - 1) / (ticks[-1] - ticks[1])}


if __name__ == "__main__":
    bare = Bare()
    for _ in range(1 + int(sys.argv[1])):
        print(bare.trial())

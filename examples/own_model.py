"""Is my patch faster? This one joins each MLP's two input projections into one matrix product.

Measure it on model objects with `python examples/own_model.py`, or in workers with
`tokenpace run HuggingFaceTB/SmolLM2-135M-Instruct --vary setup=none,examples/own_model.py:fuse`.
"""

from copy import deepcopy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class FusedMlp(torch.nn.Module):
    def __init__(self, mlp: torch.nn.Module) -> None:
        super().__init__()
        self.gate_up = torch.nn.Parameter(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))
        self.down_proj, self.act_fn = mlp.down_proj, mlp.act_fn

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        gate, up = torch.nn.functional.linear(hidden, self.gate_up).chunk(2, dim=-1)
        return self.down_proj(self.act_fn(gate) * up)


def fuse(model: PreTrainedModel) -> PreTrainedModel:
    for layer in model.model.layers:
        layer.mlp = FusedMlp(layer.mlp)
    return model


if __name__ == "__main__":
    import tokenpace

    plain = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    variants = [{"name": "plain", "model": plain}, {"name": "fused", "model": fuse(deepcopy(plain))}]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    print(tokenpace.run(variant=variants, tokenizer=tokenizer, prompt_tokens=64, generation_tokens=16))

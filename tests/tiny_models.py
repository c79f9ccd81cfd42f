"""Tiny random models of real architectures, and tokenizers of each family."""

import json
import pydoc_data.topics

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEMPLATE = (
    "<s>{% if reasoning_effort %}effort {{ reasoning_effort }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
BOS, EOS = 0, 1
SHAPE = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "initializer_range": 0.2,
}
WAITING = """
import functools, time
from transformers import LlamaForCausalLM

class Waiting(LlamaForCausalLM):
    @functools.wraps(LlamaForCausalLM.forward)
    def forward(self, *args, **kwargs):
        time.sleep(0.5 if kwargs["input_ids"].shape[1] > 1 else 0.05)
        return super().forward(*args, **kwargs)
"""


def tokenizer(family="bpe"):
    special = {"special_tokens": ["<s>", "</s>", "<unk>"], "vocab_size": 1000, "show_progress": False}
    if family == "bpe":
        core = Tokenizer(models.BPE())
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **special)
    elif family == "wordpiece":
        core = Tokenizer(models.WordPiece(unk_token="<unk>"))
        core.pre_tokenizer, core.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(**special)
    else:
        core = Tokenizer(models.Unigram())
        core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **special)
    core.train_from_iterator(list(pydoc_data.topics.topics.values())[:25], trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **tokens)


def save(kind, folder):
    if kind in ("bpe", "wordpiece", "unigram"):
        tokenizer(kind).save_pretrained(folder)
        return
    architecture = {"waiting": "llama", "mxfp4": "gpt_oss"}.get(kind, kind)
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2} if architecture == "gpt_oss" else {}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **SHAPE, **experts)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # As many real checkpoints have. It must not reach the measurement.
    model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=3.0)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    if kind == "waiting":
        (folder / "waiting.py").write_text(WAITING)
        edit_config(folder, model_type="llama", auto_map={"AutoModelForCausalLM": "waiting.Waiting"})
    if kind == "mxfp4":
        pack_experts(folder)


def greedy(folder, prompt, tokens):
    """One request at a time, with no cache, padding or `generate`."""
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(folder), list(prompt)
    for _ in range(tokens):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def edit_config(folder, name="config.json", **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


def pack_experts(folder):
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_config(
        folder, dtype="bfloat16", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": spared}
    )

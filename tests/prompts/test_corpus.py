"""Speculation is measured on real text."""

from itertools import pairwise
from pathlib import Path
from random import Random

import pytest
from helpers import json_lines, warning

import tokenpace
from tokenpace.errors import MeasureError
from tokenpace.prompts.corpus import Corpus, built_in_text


def test_the_built_in_text_is_long_and_repeats_no_paragraph():
    paragraphs = built_in_text().split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) and sum(len(one.split()) for one in paragraphs) > 20_000


def test_a_passage_has_the_exact_length_with_the_tokenizer_s_opening():
    corpus = Corpus([1], list(range(100, 200)))
    for tokens in (1, 2, 50, 100):
        opening, *text = corpus.draw(Random(tokens), tokens)
        assert (opening, len(text)) == (1, tokens - 1) and all(after == before + 1 for before, after in pairwise(text))
    with pytest.raises(MeasureError, match="--dataset"):
        corpus.check_length(101)


def test_every_variant_gets_real_text_once_one_speculates(tiny):
    from transformers import AutoTokenizer

    Path("spy.py").write_text(
        "def patch(model):\n"
        "    def note(_, given):\n"
        "        if given[0].shape[1] >= 40:\n"
        "            print(given[0][0, :40].tolist(), file=open('prompts.jsonl', 'a'), flush=True)\n"
        "    model.get_input_embeddings().register_forward_pre_hook(note)\n"
    )
    options = {"prompt_tokens": 40, "generation_tokens": 4, "num_trials": 2, "warmup": 0, "no_limits": True}
    summary = tokenpace.run(tiny(), set="setup=spy.py:patch", vary="prompt_lookup=none,4", **options)
    tokenizer, prompts = AutoTokenizer.from_pretrained(tiny()), json_lines("prompts.jsonl")
    assert len(prompts) == 4 and len(set(map(tuple, prompts))) == 2
    assert all(tokenizer.decode(prompt, skip_special_tokens=True)[3:-3] in built_in_text() for prompt in prompts)
    assert "random" not in warning(summary, "unreal_acceptance")

from random import Random

import pytest
from helpers import SMOL
from transformers import AutoTokenizer

from tokenpace.errors import MeasureError
from tokenpace.records import Case, Conversation, Job, Request
from tokenpace.worker.host import Host


def hosted(model, **settings):
    host = Host(lambda _: None)
    return host, host.load("tokenpace.engines.tokenizer", {"model": model, **settings})


@pytest.mark.parametrize("family", ["bpe", "wordpiece", "unigram", SMOL, "google-t5/t5-small"])
def test_text_encodes_to_exactly_the_length_asked(tiny, family):
    model = family if "/" in family else tiny(family)
    lexicon, tokenizer = hosted(model)[1].alphabet, AutoTokenizer.from_pretrained(model)
    lengths = [*range(2, 40), 511, 20_000]
    texts = [lexicon.draw(Random(length), length) for length in lengths]
    assert [len(ids) for ids in tokenizer(texts)["input_ids"]] == lengths
    assert len(set(texts[-1].split())) > 100


def test_a_text_cannot_be_shorter_than_its_special_tokens(tiny):
    with pytest.raises(MeasureError, match="shortest prompt"):
        hosted(tiny("bpe"))[1].alphabet.draw(Random(0), 1)


@pytest.mark.parametrize(("mode", "calls"), [("sequential", 3), ("batch", 2)])
def test_real_text_is_counted_in_tokens_and_bytes(tiny, mode, calls):
    host, _ = hosted(tiny("bpe"), mode=mode)
    texts = host.encode(["naïve", "a longer piece of text", "hi"], {})
    traces = list(host.run(Job(Case(None, None, 2), [Request(text, 0) for text in texts])).outcome.traces)
    tokenizer = AutoTokenizer.from_pretrained(tiny("bpe"))
    assert [t.prompt_tokens for t in traces] == [len(tokenizer.encode(text)) for text in texts]
    assert (traces[0].prompt_bytes, len({t.sent for t in traces})) == (6, calls)


def test_a_conversation_gets_one_bos_and_idle_threads_are_warned_of(tiny, monkeypatch):
    for name in ("RAYON_NUM_THREADS", "TOKENIZERS_PARALLELISM"):
        monkeypatch.setenv(name, "1")  # so that the engine's own values are undone
    host, chat = hosted(tiny("bpe"), threads=2)[0], [{"role": "user", "content": "hi"}]
    measured = host.run(
        Job(Case(None, None, 1), [Request(prompt, 0) for prompt in host.encode([Conversation(chat)], {})])
    )
    expected = AutoTokenizer.from_pretrained(tiny("bpe")).apply_chat_template(chat, add_generation_prompt=True)
    assert next(measured.outcome.traces).prompt_tokens == len(expected["input_ids"])
    assert [notice.code for notice in measured.notices] == ["no_effect"]

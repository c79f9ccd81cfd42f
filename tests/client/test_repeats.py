"""The client's shortcuts for chunks that repeat must read every stream as its full parser does."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_server import DONE

from tokenpace.client import answers, events
from tokenpace.client.answers import read_answer

SHAPES = [
    lambda text: {"delta": {"content": text}},
    lambda text: {"delta": {"content": text}, "finish_reason": None, "note": "100%"},
    lambda text: {"delta": {"content": "", "reasoning_content": text}},
    lambda text: {"delta": {"reasoning": text}},
    lambda text: {"delta": {"reasoning": text, "reasoning_content": text}},
    lambda text: {"delta": {"reasoning": "fixed", "content": text}},
    lambda text: {"delta": {"content": [{"type": "thinking", "text": text}]}},
    lambda text: {"delta": {"content": text, "tool_calls": [{"function": {"arguments": "{"}}]}},
    lambda text: {"logprobs": {"text": text}, "delta": {"content": "fixed"}},
    lambda text: {"text": text},
    lambda text: {"text": text, "finish_reason": "stop"},
]
USAGES = [
    lambda count: None,
    lambda count: {"prompt_tokens": 9, "total_tokens": 9 + count, "completion_tokens": count},
    lambda count: {"prompt_tokens": 9, "completion_tokens": count},
    lambda count: {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10},
    lambda count: {"prompt_tokens": 9, "completion_tokens": count, "total_tokens": 9 + count, "reasoning_tokens": 3},
    lambda count: {"prompt_tokens": 9, "completion_tokens": count, "total_tokens": 12 + count},
    lambda count: {"prompt_tokens": 0},
]
TEXTS = st.lists(st.text('a "\\\né問%}', max_size=3), min_size=1, max_size=6)
RUNS = st.tuples(st.sampled_from(SHAPES), st.sampled_from(USAGES), st.sampled_from([1, 1, 2]), st.booleans(), TEXTS)


def stream(runs):
    count = 0
    for shape, usage, step, is_ascii, texts in runs:
        for text in texts:
            count += step
            chunk = {"id": "1", "choices": [shape(text)], "usage": usage(count)}
            yield f"data: {json.dumps(chunk, ensure_ascii=is_ascii)}\n\n".encode()
    yield DONE


@settings(max_examples=400)
@given(st.lists(RUNS, min_size=1, max_size=3))
def test_an_answer_is_the_same_without_the_shortcut(runs):
    chunks = list(enumerate(stream(runs)))
    with patch.object(answers, "_MOST_WRONG_GUESSES", 0):
        expected = read_answer(chunks)
    assert read_answer(chunks) == expected


@pytest.mark.parametrize("usage", USAGES[:2])
def test_repeats_are_not_parsed(usage):
    chunks = list(enumerate(stream([(SHAPES[0], usage, 1, True, list("abcdefghij"))])))
    with patch.object(answers, "_add_choice", wraps=answers._add_choice) as parse:
        assert read_answer(chunks).text == "abcdefghij"
    assert parse.call_count == 2  # the first chunk, and the check of what is to be repeated


PIECES = st.sampled_from([b"data: a\n\n", b"data: ", b"b ", b"\n", b"\r", b"\n\n", b"event: x\n", b": c\n\n"])


@settings(max_examples=400)
@given(st.lists(st.lists(PIECES, max_size=4).map(b"".join), max_size=8))
def test_events_are_the_same_without_the_shortcut(reads):
    assert list(events.events(enumerate(reads))) == list(events._events_by_line(enumerate(reads)))

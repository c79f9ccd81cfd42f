"""From a stream's bytes to a trace, with the times made up."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted_server import DONE, delta, event, usage

from tokenpace.client.capture import Capture
from tokenpace.client.http import api_root
from tokenpace.client.traces import to_trace
from tokenpace.metrics.values import of_trial
from tokenpace.records import Case, Trial


def read(*timed, count=None):
    capture = Capture(100)
    capture.sent = 0
    for time, chunk in timed:
        capture.add(time, chunk)
    return to_trace(capture, count)


def metric(name, *timed, count=None):
    return of_trial(name, Trial("a", Case(8), [read(*timed, count=count)[0]]))


@pytest.mark.parametrize(
    "first",
    [
        delta(content="a"),
        delta(reasoning_content="a"),
        delta(reasoning="a", reasoning_content="a", content=None),
        delta(tool_calls=[{"function": {"name": "a"}}]),
        delta(tool_calls=[{"function": {"arguments": "a"}}]),
        event({"choices": [{"text": "a"}]}),
    ],
)
def test_the_first_tick_is_the_first_output_of_any_kind(first):
    early = delta(role="assistant", content="") + b": keepalive\n\nevent: ping\ndata: x\n\n"
    trace, text = read((0, early), (0.2, first), (0.3, delta("length", content="b") + usage(8, 2)))
    assert (list(trace.ticks), trace.generated_tokens, trace.prompt_tokens, text) == ([0.2, 0.3], 2, 8, "ab")


@pytest.mark.parametrize("count", [None, lambda text: len(text.split())])
def test_chunks_of_several_tokens_take_their_count_from_usage(count):
    chunks = [(1 + n / 10, delta(content=" a b c d e")) for n in range(4)]
    assert metric("decode_tps", *chunks, (1.3, delta("length") + usage(8, 20) + DONE), count=count) == pytest.approx(50)


def test_eos_gets_a_tick_of_its_own():
    stream = [(1.0, delta(content="a")), (1.1, delta(content="b")), (1.2, delta("stop") + usage(8, 3))]
    assert metric("tpot_ms", *stream) == pytest.approx(100)
    assert metric("ttft_ms", (0.5, delta("stop") + usage(8, 1))) == 500


@pytest.mark.parametrize("blank", [delta(content=""), b": nothing\n\n"])
def test_tokens_with_no_text_take_their_time_too(blank):
    stream = [(1 + n / 100, delta(content="ab") if n < 20 else blank) for n in range(128)]
    assert metric("tpot_ms", *stream, (2.27, delta("length") + usage(8, 128))) == pytest.approx(10)


def test_empty_chunks_are_filler_unless_usage_counts_them():
    stream = [(1 + n / 100, delta(content="ab" if n >= 5 else "")) for n in range(10)]
    for total in (5, 10):
        whole = [*stream, (1.09, delta("length") + usage(8, total))]
        assert (metric("ttft_ms", *whole), metric("tpot_ms", *whole)) == pytest.approx((1050, 10))


def test_reasoning_that_is_never_streamed_does_not_count_as_decoding():
    ending = delta("stop") + usage(8, 502, completion_tokens_details={"reasoning_tokens": 500})
    assert metric("tpot_ms", (5, delta(content="a")), (5.1, delta(content="b") + ending)) == pytest.approx(100)


def test_without_usage_the_whole_text_is_tokenized_once():
    stream = [(1, delta(content="un")), (2, delta(content="til")), (3, delta(content=" now") + DONE)]
    with_tokenizer, without = read(*stream, count=lambda text: len(text.split()))[0], read(*stream)[0]
    assert (with_tokenizer.generated_tokens, without.generated_tokens, without.estimated) == (2, 3, True)


def test_an_answer_that_comes_all_at_once_has_no_decode_speed():
    assert metric("decode_tps", (1, delta(content="a") * 5 + delta("length") + usage(8, 5))) is None


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        (b"", "cut stream"),
        (b'data: {"choi', "bad stream"),
        (event({"error": {"message": "no memory"}}) + DONE, "error event: no memory"),
        (b"event: error\ndata: overloaded\n\n", "error event: overloaded"),
        (b'error: {"code": 500, "message": "full"}\n\n' + DONE, "error event: full"),
        (delta("abort") + DONE, "error event"),
        (b"data: [1]\n\n", "bad stream"),
        (b"data: " + b"x" * 16_000_001 + b"\n\n", "bad stream: an event is over 16 MB"),
    ],
    ids=range(8),
)
def test_a_stream_that_goes_wrong_is_a_failed_request(rest, cause):
    trace, _ = read((1, delta(content="a")), (2, rest))
    assert (trace.end, len(trace.ticks), trace.generated_tokens) == ("failed", 0, 0)
    assert trace.error.startswith(cause)


@given(
    st.lists(st.text("aé問🙂 \n\r\u2028", min_size=1, max_size=4), min_size=1, max_size=6),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.sampled_from([b"", DONE]),
    st.integers(0, 20),
    st.data(),
)
def test_any_split_and_any_line_end_give_the_same_answer(texts, line_end, done, surplus, data):
    pieces = [delta(content=text) for text in texts] + [delta("length") + usage(8, len(texts) + surplus) + done]
    whole, split = [], []
    for time, piece in enumerate(pieces, start=1):
        whole.append((time, piece))
        piece = piece.replace(b"\n", line_end)
        cuts = sorted(data.draw(st.sets(st.integers(0, len(piece)))) | {0, len(piece)})
        split += [(time, piece[start:end]) for start, end in pairwise(cuts)]
    trace, text = read(*split)
    assert (trace, text) == read(*whole) and text == "".join(texts)
    assert sum(trace.tick_tokens or [len(trace.ticks)]) == trace.generated_tokens == len(texts) + surplus


@pytest.mark.parametrize(
    ("given_url", "root"),
    [
        ("127.0.0.1:8000", "http://127.0.0.1:8000/v1"),
        ("http://127.0.0.1:8000/v1/", "http://127.0.0.1:8000/v1"),
        ("https://localhost/openai/v1/chat/completions", "https://localhost/openai/v1"),
        ("https://localhost/v1beta/openai?version=2", "https://localhost/v1beta/openai?version=2"),
    ],
)
def test_a_url_works_however_much_of_it_is_given(given_url, root):
    assert str(api_root(given_url)) == root

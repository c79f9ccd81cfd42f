"""vLLM's /v1/completions, with its extensions that take and give token ids."""

import json
from collections import deque
from collections.abc import Set
from itertools import accumulate, pairwise
from typing import Any

from tokenpace.engines.private_server import check_work, json_events
from tokenpace.engines.speculation import with_reported_drafts
from tokenpace.engines.tokens import token_trace
from tokenpace.http.answers import StreamError
from tokenpace.http.capture import Capture
from tokenpace.records import Request, Trace

PATH = "/v1/completions"
_GREEDY = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True, "temperature": 0}


def as_post(request: Request, stops: Set[int]) -> Request:
    """Wrap a request for the HTTP driver, with the whole JSON body as its prompt.

    vLLM would also stop at its tokenizer's EOS, so it is told to ignore that, and given the tokens to stop at.
    """
    own = {"prompt": request.ids, "max_tokens": request.max_tokens, "ignore_eos": True, "stop_token_ids": sorted(stops)}
    return Request(json.dumps(_GREEDY | own), request.max_tokens + len(request.ids))  # The prompt's ids come back.


def to_trace(capture: Capture, request: Request, eos: Set[int], ignore_eos: bool) -> Trace:
    """Build a request's trace from its captured answer."""
    times: list[float] = []
    output: list[int] = []
    event: dict[str, Any] = {}
    chunks: list[int] = []  # how many tokens each held
    for time, event in json_events(capture):
        for choice in event.get("choices", ()):
            if choice.get("token_ids") is None:
                raise StreamError("it sent no token ids: this vLLM is too old to have return_token_ids")
            if choice["token_ids"]:
                times += [time] * len(choice["token_ids"])
                output += choice["token_ids"]
                chunks.append(len(choice["token_ids"]))
    _check_usage(event.get("usage"), request, output, set() if ignore_eos else eos)
    trace = token_trace(capture.sent, times, request.ids, output, eos, ignore_eos)
    if drafts := (event.get("metrics") or {}).get("speculative_decoding"):
        return with_reported_drafts(trace, *count_drafts(drafts, chunks, request.max_tokens), len(chunks))
    return trace


def count_drafts(drafts: dict[str, Any], chunks: list[int], max_tokens: int) -> tuple[int, int]:
    """Count the drafted and the accepted tokens that could save a step. vLLM's own totals go past `max_tokens`.

    vLLM lists only the steps that drafted, so each is placed in the first chunk of the stream that has room for it.
    That is its true place, except for a wholly rejected draft among steps that had none.
    """
    steps = deque(zip(drafts.get("per_step_drafted") or (), drafts.get("per_step_accepted") or (), strict=True))
    drafted = accepted = 0
    answer_tokens = sum(chunks)
    # The first step never drafts, and a slow stream may have merged later ones into its chunk.
    for given, end in pairwise([1, *accumulate(chunks)]):
        # The last step may have had more tokens accepted than the answer had room for.
        while steps and given < end and (given + steps[0][1] < end or end == answer_tokens):
            length, right = steps.popleft()
            drafted += min(length, max_tokens - given - 1)
            accepted += min(right, end - given - 1)
            given += right + 1
    return drafted, accepted


def _check_usage(usage: dict[str, Any] | None, request: Request, output: list[int], stops: Set[int]) -> None:
    """Fail a request for which the server did other work than was asked for."""
    if not (usage and output):
        raise StreamError("cut stream: it ended with no last event")
    computed = usage["prompt_tokens"] - ((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
    check_work(request, computed, len(output), ended_at_eos=output[-1] in stops)
    if usage["completion_tokens"] != len(output):
        raise StreamError(f"the server counted {usage['completion_tokens']:,} tokens, and sent {len(output):,}")

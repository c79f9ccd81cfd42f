"""Makes a load test's traces from what the server sent, and what the client knows of each prompt."""

import asyncio
import re
from dataclasses import dataclass
from hashlib import blake2b

from tokenpace.engines.server.echoes import without_echoes
from tokenpace.http.answers import Answer, StreamError, content_text, read_in_slices
from tokenpace.http.capture import Capture
from tokenpace.http.traces import TokenCounter, to_trace
from tokenpace.records import Conversation, Prompt, Request, Shard, Trace
from tokenpace.records.trace import OUTGREW_CONTEXT, PAST_CONTEXT, begin_fingerprint, finish_fingerprint
from tokenpace.redaction import Redactor

_COMPARED_WORDS = 64
_REST_SECONDS = 0.001
_ERROR_CHARACTERS = 300
_TOO_LONG = re.compile(
    r"(HTTP (400|413|422|500)|error event):.*(context[ _](size|length|window)|max_model_len|too long)", re.IGNORECASE
)


@dataclass(slots=True)
class _Sent:
    """What is kept of a request until its trace is made. Synthetic prompts are not, as they would fill the memory."""

    prompt_tokens: int | None
    uncounted_prompt: Prompt | None
    shared_tokens: int | None
    shared_fraction: float | None
    line: int | None
    fingerprint: blake2b | None


@dataclass(frozen=True)
class Tracer:
    """Makes one job's traces."""

    count: TokenCounter | None
    redactor: Redactor
    ignores_eos: bool
    is_greedy: bool
    shard: Shard | None = None

    def describe(self, request: Request) -> _Sent:
        prompt, tokens = request.prompt, request.prompt_tokens
        is_comparable = self.is_greedy and request.line is None
        hashed = prompt.messages if isinstance(prompt, Conversation) else prompt
        fingerprint = begin_fingerprint(hashed) if is_comparable else None
        if tokens and not self.count:
            tokens = _text(prompt).count(" ") + 1  # Its length is a guess, but a word is at least a token.
        uncounted = None if tokens else prompt
        return _Sent(tokens, uncounted, request.shared_tokens, request.shared_fraction, request.line, fingerprint)

    async def trace_in_slices(self, capture: Capture) -> Trace:
        """Make a trace while other requests are streaming, without holding them up."""
        answer = None
        if not capture.error:
            try:
                answer = await read_in_slices(capture.chunks(), _REST_SECONDS)
            except StreamError as error:
                capture.error = str(error)
            if not capture.request.prompt_tokens:
                await asyncio.to_thread(self._count_prompt, capture.request)
        return self.trace(capture, answer)

    def trace(self, capture: Capture, answer: Answer | None = None) -> Trace:
        trace = self._trace_of_request(capture, answer)
        if self.shard:
            trace.client, trace.number = self.shard.client, capture.number
        return trace

    def _trace_of_request(self, capture: Capture, answer: Answer | None) -> Trace:
        if not capture.is_over:
            return Trace(capture.sent, [], 0, 0, "unfinished", due=capture.due, turn=capture.turn)
        sent: _Sent = capture.request
        trace, text = to_trace(capture, self.count, answer)
        trace.conversation, trace.turn = capture.number if capture.turn else None, capture.turn
        if trace.error:
            trace.error = self._safe_error(trace.error, capture)
            return trace
        trace.least_prompt_tokens = self._count_prompt(sent)
        trace.prompt_tokens = trace.prompt_tokens or trace.least_prompt_tokens
        trace.shared_tokens = _shared_tokens(sent, trace.prompt_tokens)
        trace.asked_tokens = capture.max_tokens if self.ignores_eos else None
        # A later turn holds the server's own answers, and so is another prompt for each variant.
        if sent.fingerprint and trace.delivery != "hidden" and (capture.turn or 1) == 1:
            trace.fingerprint = finish_fingerprint(sent.fingerprint, text.split()[:_COMPARED_WORDS])
        return trace

    def _safe_error(self, error: str, capture: Capture) -> str:
        """Return an error as it may be saved: short, and without secrets or the user's prompt."""
        sent: _Sent = capture.request
        cause, colon, detail = self.redactor.text(error).partition(": ")
        detail = without_echoes(detail[: 2 * _ERROR_CHARACTERS], sent.uncounted_prompt or "")
        return (_length_cause(error, capture.turn, sent.line) + cause + colon + detail)[:_ERROR_CHARACTERS]

    def _count_prompt(self, sent: _Sent) -> int:
        if not sent.prompt_tokens:
            text = _text(sent.uncounted_prompt or "")
            sent.prompt_tokens = self.count(text) if self.count else len(text.split())
        return sent.prompt_tokens


def _shared_tokens(sent: _Sent, prompt_tokens: int) -> int | None:
    """Return what a perfect cache would hit: any prefix or history, and what the row shares with other rows."""
    if sent.shared_tokens is None and sent.shared_fraction is None:
        return None
    known = min(sent.shared_tokens or 0, prompt_tokens)
    return known + round((sent.shared_fraction or 0) * (prompt_tokens - known))


def _text(prompt: Prompt) -> str:
    if isinstance(prompt, Conversation):
        return " ".join(content_text(message.get("content")) for message in prompt.messages)
    return str(prompt)


def _length_cause(error: str, turn: int | None, line: int | None) -> str:
    """Return the words to put before an error if a conversation or a trace's row was too long for the server."""
    if not _TOO_LONG.match(error):
        return ""
    if line:
        return f"{PAST_CONTEXT}: line {line}: "
    return f"{OUTGREW_CONTEXT}: at turn {turn}: " if turn and turn > 1 else ""

"""Speculative decoding with a draft model, through mlx-lm's own loop."""

from collections.abc import Iterator, Set
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generation_stream, speculative_generate_step, wired_limit
from mlx_lm.models.cache import can_trim_prompt_cache, make_prompt_cache

from tokenpace.engines import Progress, hub, page_cache
from tokenpace.engines.mlx import loading
from tokenpace.engines.pairs import check_pair
from tokenpace.engines.speculation import draft_settings, with_drafts
from tokenpace.engines.stopwatch import Stopwatch
from tokenpace.engines.tokens import token_trace
from tokenpace.errors import InputError, MeasureError
from tokenpace.records import Job, Loaded, Request, Settings, Trace

_DRAFT_TOKENS = 3  # the default of mlx-lm's commands
_WEIGHTS = "model*.safetensors"


@dataclass
class _Answer:
    """One request's tokens, step by step."""

    sent: float
    ticks: list[float] = field(default_factory=list)
    steps: list[list[int]] = field(default_factory=list)
    drafted: int = 0


class Draft:
    """A draft model. The constructor checks and downloads it, and reads no weights."""

    def __init__(self, settings: Settings, progress: Progress) -> None:
        check_pair(settings, same_size_for=None)
        self._settings = own = draft_settings(settings)
        self._tokens: int = settings.get("draft_tokens", _DRAFT_TOKENS)
        self._folder = hub.download(own, progress, "*config.json", "*.index.json", "*.py")
        if not own.get("random_weights"):
            self._folder = hub.download(own, progress, _WEIGHTS)
            if not (weights := sorted(self._folder.glob(_WEIGHTS))):
                hub.check_reachable(own)
            page_cache.warm(weights, progress)

    def load(self, model: Any) -> None:
        """Read the draft's weights, once it is clear that it and the model can both take back a token."""
        with hub.refusals(self._settings["model"]):
            self._model = loading.build(self._folder, self._settings)[0]
        caches = [*make_prompt_cache(model), *make_prompt_cache(self._model)]
        if not can_trim_prompt_cache(caches):
            raise InputError("mlx-lm cannot speculate with a model that has a recurrent state, as one of these has")
        self._window = min((cache.max_size for cache in caches if hasattr(cache, "max_size")), default=None)
        mx.eval(self._model.parameters())

    def describe(self, loaded: Loaded) -> Loaded:
        """Add the draft to the description of the loaded model."""
        weights = (loaded.weights_bytes or 0) + loading.weights_bytes(self._model)
        settings = loaded.settings | {"draft_tokens": self._tokens}
        # Turns end after a set number of steps. With fewer and longer ones, it would not keep pace with the others.
        return replace(loaded, settings=settings, weights_bytes=weights, pausing=None)

    def run(
        self, model: Any, job: Job, eos: Set[int], options: dict[str, Any], stopwatch: Stopwatch
    ) -> Iterator[Trace]:
        """Run the requests one after another."""
        self._check_window(job)
        answers: list[_Answer] = []
        with wired_limit(model, [generation_stream]):
            for request in job.requests:
                if answers:
                    stopwatch.progress(f"request {len(answers) + 1} of {len(job.requests)}")
                answers.append(self._answer(model, request, set() if job.ignore_eos else eos, options, stopwatch))
                mx.synchronize(generation_stream)
        return (_trace(*pair, eos, job.ignore_eos) for pair in zip(answers, job.requests, strict=True))

    def _check_window(self, job: Job) -> None:
        """Once a sliding window is full, mlx-lm leaves rejected tokens in the cache, and gives wrong answers."""
        longest = max(len(request.ids) + request.max_tokens for request in job.requests)
        if self._window and longest + self._tokens >= self._window:
            message = f"mlx-lm can speculate only within the sliding window of {self._window:,} tokens"
            raise MeasureError("too_long", f"{message}, and a request has {longest:,} besides its draft")

    def _answer(
        self, model: Any, request: Request, stops: Set[int], options: dict[str, Any], stopwatch: Stopwatch
    ) -> _Answer:
        prompt, sizes = mx.array(request.ids), {"max_tokens": request.max_tokens, "num_draft_tokens": self._tokens}
        answer, is_within_a_step = _Answer(stopwatch.start()), False
        with closing(speculative_generate_step(prompt, model, self._model, **sizes, **options)) as tokens:
            for given, (token, _, is_from_draft) in enumerate(tokens):
                # A step's tokens reach the host together, and are yielded one by one with the model's own last.
                if not is_within_a_step:
                    answer.ticks.append(stopwatch.tick())
                    answer.steps.append([])
                    # A draft for the last token can save no step.
                    answer.drafted += min(self._tokens, request.max_tokens - given - 1)
                answer.steps[-1].append(token)
                is_within_a_step = is_from_draft
                if token in stops:
                    break
        return answer


def _trace(answer: _Answer, request: Request, eos: Set[int], ignore_eos: bool) -> Trace:
    output = [token for step in answer.steps for token in step]
    trace = token_trace(answer.sent, answer.ticks, request.ids, output, eos, ignore_eos)
    tick_tokens = list(map(len, answer.steps)) if len(answer.steps) < len(output) else None
    return with_drafts(replace(trace, tick_tokens=tick_tokens), answer.drafted)

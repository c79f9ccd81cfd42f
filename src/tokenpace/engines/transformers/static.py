"""Static batching: left-padded batches through `generate`, one after another."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import StoppingCriteria, StoppingCriteriaList

from tokenpace.engines.stopwatch import Stopwatch
from tokenpace.engines.tokens import token_trace
from tokenpace.engines.transformers import devices
from tokenpace.engines.transformers.compiling import compile_seconds
from tokenpace.errors import MeasureError
from tokenpace.records import Case, Job, Request, Trace, fits_context

# `generate` keeps a static cache in these attributes of the model, at the largest size that it has had.
KEPT_BY_GENERATE = ("_cache", "_previous_max_cache_length")


class Streamer:
    """Reports each step to the stopwatch, and keeps its time and tokens.

    `generate` calls it with tokens that have reached the host, so the device has finished the step.
    """

    def __init__(self, stopwatch: Stopwatch) -> None:
        self.steps: list[tuple[float, Any]] = []
        self._stopwatch = stopwatch
        self._has_had_prompt = False

    def put(self, tokens: Any) -> None:
        if self._has_had_prompt:
            self.steps.append((self._stopwatch.tick(), tokens))
        self._has_had_prompt = True

    def end(self) -> None:
        pass


class _RowLimits(StoppingCriteria):  # type: ignore[misc]
    """Ends each sequence at its own limit."""

    def __init__(self, lengths: Any) -> None:
        self._lengths = lengths

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        return self._lengths <= input_ids.shape[1]


class StaticBatches:
    """Runs a job's requests in fixed batches, each until its last row ends."""

    def __init__(self, model: Any, options: dict[str, Any], eos: set[int]) -> None:
        self._model = model
        self._options = options
        self._eos = eos
        self._layers = _decoder_layers(model)

    def prepare(self, job: Job) -> None:
        size = job.case.batch_size or 1
        self._stops = set() if job.ignore_eos else self._eos
        groups = [job.requests[start : start + size] for start in range(0, len(job.requests), size)]
        self._batches = [(group, self._arguments(group)) for group in groups]
        devices.synchronize(devices.holding(self._model))

    def _arguments(self, requests: Sequence[Request]) -> dict[str, Any]:
        """Build the arguments of `generate` for one batch."""
        width = max(len(request.ids) for request in requests)
        vocabulary = self._model.config.get_text_config().vocab_size
        pad = min((token for token in self._eos if token < vocabulary), default=0)
        ids = [[pad] * (width - len(request.ids)) + list(request.ids) for request in requests]
        mask = [[0] * (width - len(request.ids)) + [1] * len(request.ids) for request in requests]
        limits = [request.max_tokens for request in requests]
        self._check_context(width, max(limits))
        device = self._model.device
        arguments = {
            "input_ids": torch.tensor(ids, device=device),
            "attention_mask": torch.tensor(mask, device=device),
            "max_new_tokens": max(limits),
            "eos_token_id": sorted(self._stops) or None,
            "pad_token_id": pad,
        }
        if len(set(limits)) > 1:
            lengths = torch.tensor(limits, device=device) + width
            arguments["stopping_criteria"] = StoppingCriteriaList([_RowLimits(lengths)])
        return self._options | arguments

    def _check_context(self, width: int, steps: int) -> None:
        """Refuse a batch that would run past the model's last position.

        A row that has ended stays in the batch, so the longest prompt is fed for as many steps as the longest answer.
        """
        if (context := position_limit(self._model)) and not fits_context(width, steps, context):
            raise MeasureError(
                "too_long",
                f"a static batch runs its longest prompt ({width:,} tokens) for as long as its longest answer "
                f"({steps:,}), which passes the context of {context:,}. "
                f"Use -b 1, or -g {context - width + 1} or less.",
            )

    def run(self, job: Job, stopwatch: Stopwatch) -> Iterator[Trace]:
        timed = []
        with self._pausing_between_layers(stopwatch):
            for number, (requests, arguments) in enumerate(self._batches):
                if number:
                    stopwatch.progress(f"batch {number + 1} of {len(self._batches)}")
                timed.append((requests, *self._generate(arguments, stopwatch)))
        return (trace for batch in timed for trace in self._traces(*batch))

    def try_out(self, tokens: int) -> None:
        """Generate a few tokens now, so that what the model refuses is one input error, and not one for each case."""
        job = Job(Case(tokens, tokens, 1), [Request([0] * tokens, tokens)])
        self.prepare(job)
        self.run(job, Stopwatch())

    def _generate(self, arguments: dict[str, Any], stopwatch: Stopwatch) -> tuple[float, Streamer]:
        """Run one batch. Return when it started, and the streamer that holds its steps."""
        streamer = Streamer(stopwatch)
        sent = stopwatch.start()
        self._model.generate(**arguments, streamer=streamer)
        return sent, streamer

    @contextmanager
    def _pausing_between_layers(self, stopwatch: Stopwatch) -> Iterator[None]:
        """Let the stopwatch pause within a pass, unless the hooks for that would make compiled code compile again."""
        is_compiled = "compile_config" in self._options or compile_seconds()  # The user's own code may have done it.
        layers = self._layers if stopwatch.is_sliced and not is_compiled else []

        def before_layer(number: int, *_: Any) -> None:
            if stopwatch.pauses_before(number, len(layers)):
                stopwatch.pause()

        with ExitStack() as hooks:
            for number, layer in enumerate(layers):
                hooks.enter_context(layer.register_forward_pre_hook(partial(before_layer, number)))
            yield

    def _traces(self, requests: Sequence[Request], sent: float, streamer: Streamer) -> list[Trace]:
        """Split a batch's steps into one trace for each row."""
        # A put holds one token a sequence, or several with speculative decoding.
        steps = [(time, tokens.reshape(len(requests), -1).tolist()) for time, tokens in streamer.steps]
        slots = max(len(request.ids) for request in requests) + sum(len(rows[0]) for _, rows in steps)
        traces = []
        for row, request in enumerate(requests):
            # Tokens are counted by position, because the padding after a row's end may have the same id as EOS.
            output: list[int] = []
            times: list[float] = []
            for time, token in ((time, token) for time, rows in steps for token in rows[row]):
                output.append(token)
                times.append(time)
                if token in self._stops or len(output) == request.max_tokens:
                    break
            trace = token_trace(sent, times, request.ids, output, self._eos, not self._stops)
            traces.append(replace(trace, wasted_slots=slots - len(request.ids) - len(output)))
        return traces

    def reset(self) -> None:
        self._batches = []
        for name in KEPT_BY_GENERATE:
            vars(self._model).pop(name, None)
        if "compile_config" in self._options:
            # Otherwise a later case gets slower code for dynamic shapes or, past torch's limit, none at all.
            torch.compiler.reset()


def position_limit(model: Any) -> int | None:
    """Return the length of a model's table of positions. Rotary embeddings have none, as they are computed for any."""
    config = model.config.get_text_config()
    is_rotary = getattr(config, "rope_parameters", None) or getattr(config, "rope_theta", None)
    return None if is_rotary else getattr(config, "max_position_embeddings", None) or None


def _decoder_layers(model: Any) -> list[Any]:
    """Return the model's stack of layers: the list of modules with the most weights."""
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    return list(max(lists, key=lambda one: sum(weight.numel() for weight in one.parameters()), default=[]))

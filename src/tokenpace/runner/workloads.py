"""The job of each trial: fresh synthetic prompts, or a pass over real ones."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from tokenpace.errors import MeasureError
from tokenpace.plan.grid import loosely
from tokenpace.plan.options import Plan
from tokenpace.prompts.rows import Sample, name_rows
from tokenpace.prompts.synthetic import Alphabet, Cycle, SyntheticRequests
from tokenpace.records import Case, Conversation, Job, Notice, Prompt, Request, fits_context
from tokenpace.worker.handle import Worker

MAX_PROMPT_TOKENS = 1 << 27  # a GiB of token ids, before any model has seen them


class Workload(Protocol):
    def job(self, variant: str, worker: Worker, case: Case, key: str) -> Job:
        """A trial's work. Jobs with one `key` have the same prompts."""

    def warm_ups(self, variant: str, worker: Worker, case: Case, key: str, count: int) -> list[Job]: ...


def _refuse_vast(prompt_tokens: int) -> None:
    if prompt_tokens > MAX_PROMPT_TOKENS:
        message = f"{prompt_tokens:,} prompt tokens at once is past tokenpace's limit of {MAX_PROMPT_TOKENS:,}"
        raise MeasureError("out_of_memory", message)


def _tokens(prompt: Prompt) -> int:
    return len(prompt.messages if isinstance(prompt, Conversation) else prompt)


class Synthetic:
    def __init__(self, plan: Plan) -> None:
        self._seed = plan.seed
        self._alphabets: list[Alphabet] = []

    def warm_ups(self, variant: str, worker: Worker, case: Case, key: str, count: int) -> list[Job]:
        return [self.job(variant, worker, case, f"{key}/{number}") for number in range(count)]

    def job(self, variant: str, worker: Worker, case: Case, key: str) -> Job:
        assert case.prompt_tokens
        prompt, generation = case.prompt_tokens, case.generation_tokens or 0
        context = worker.ready.loaded.context_tokens
        if not fits_context(prompt, generation, context):
            message = f"{prompt:,} tokens in and {generation:,} out do not fit the context of {context:,}"
            raise MeasureError("too_long", message)
        size = case.batch_size or 1
        _refuse_vast(size * prompt)
        alphabet = self._shared(worker.ready.alphabet)
        return Job(case, SyntheticRequests(alphabet, f"{self._seed}/{case}/{key}", size, prompt, generation))

    def _shared(self, own: Alphabet) -> Alphabet:
        """The earliest alphabet that suits this engine, so that variants get identical prompts."""
        for alphabet in self._alphabets:
            if alphabet == own or alphabet.serves(own):
                return alphabet
        self._alphabets.append(own)
        return own


class Real:
    def __init__(self, plan: Plan, samples: list[Sample], notify: Callable[[Notice], None]) -> None:
        self._plan = plan
        self._samples = samples
        self._notify = notify
        self._encoded: dict[str, list[Prompt]] = {}
        self.template_args = {name: loosely(value) for name, value in plan.template_arg.items()}

    def warm_ups(self, variant: str, worker: Worker, case: Case, key: str, count: int) -> list[Job]:
        whole = self.job(variant, worker, case, key)
        return [replace(whole, requests=whole.requests[: case.batch_size])] * count

    def job(self, variant: str, worker: Worker, case: Case, key: str) -> Job:
        requests, size = self.requests(variant, worker, case), case.batch_size or 1
        if self._plan.samples == "batch":
            _refuse_vast(size * min(_tokens(request.prompt) for request in requests))
            requests = list(Cycle(requests, 0, size))
        elif len(requests) < size:
            message = f"{len(requests):,} prompts cannot fill a batch of {size:,}. `--samples batch` repeats them."
            self._notify(Notice("few_requests", message, variant))
        longest = max(_tokens(request.prompt) for request in requests)
        return Job(
            case,
            requests,
            getattr(self._plan, "ignore_eos", False),
            longest_prompt=longest,
            template_args=self.template_args,
        )

    def requests(self, variant: str, worker: Worker, case: Case) -> list[Request]:
        if variant not in self._encoded:
            self._encoded[variant] = worker.encode([sample.prompt for sample in self._samples], self.template_args)
        limit, context = case.generation_tokens or 0, worker.ready.loaded.context_tokens
        requests, too_long, empty = [], [], []
        for sample, prompt in zip(self._samples, self._encoded[variant], strict=True):
            request = Request(prompt, min(sample.max_tokens or limit, limit))
            if not prompt:
                empty.append(sample.place)
            elif fits_context(_tokens(prompt), request.max_tokens, context):
                requests.append(request)
            else:
                too_long.append(sample.place)
        if empty:
            self._notify(Notice("rows_skipped", name_rows(empty, "with no tokens"), variant))
        if too_long:
            why = f"too long for the context of {context:,} with up to {limit:,} new tokens"
            self._notify(Notice("rows_skipped", name_rows(too_long, why), variant))
        if not requests:
            raise MeasureError("too_long", "no row of the data set fits the model's context")
        return requests

"""The workload of `run` and `tokenize`: a batch of fresh synthetic prompts, or a pass over a data set."""

from tokenpace.errors import MeasureError
from tokenpace.plan.options import Plan
from tokenpace.prompts.dataset import Dataset
from tokenpace.prompts.synthetic import Alphabet, Lengths, SyntheticRequests
from tokenpace.records import Case, Job, Run, fits_context
from tokenpace.worker.handle import Worker
from tokenpace.workloads import Notify, Source, Workload, check_batch_tokens
from tokenpace.workloads.dataset import DatasetWorkload


def create(plan: Plan, run: Run, source: Source | None, notify: Notify) -> Workload:
    return DatasetWorkload(plan, source, notify) if isinstance(source, Dataset) else SyntheticWorkload(plan.seed)


class SyntheticWorkload:
    """A trial is one batch of random prompts."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._alphabets: list[Alphabet] = []

    def warm_ups(self, worker: Worker, case: Case, key: str, count: int) -> list[Job]:
        return [self.job(worker, case, f"{key}/{number}") for number in range(count)]

    def job(self, worker: Worker, case: Case, key: str) -> Job:
        assert case.prompt_tokens
        prompt, generation = case.prompt_tokens, case.generation_tokens or 0
        context = worker.loaded.context_tokens
        if not fits_context(prompt, generation, context):
            message = f"{prompt:,} tokens in and {generation:,} out do not fit the context of {context:,}"
            raise MeasureError("too_long", message)
        size = case.batch_size or 1
        check_batch_tokens(size * prompt)
        alphabet = self._shared(worker.alphabet)
        seed = f"{self._seed}/{case}/{key}"
        lengths = (Lengths.of(case, name, seed, size) for name in ("prompt_tokens", "generation_tokens"))
        return Job(case, SyntheticRequests(alphabet, seed, size, *lengths))

    def _shared(self, own: Alphabet) -> Alphabet:
        """The earliest alphabet that suits this engine, so that variants get identical prompts."""
        for alphabet in self._alphabets:
            if alphabet == own or alphabet.serves(own):
                return alphabet
        self._alphabets.append(own)
        return own

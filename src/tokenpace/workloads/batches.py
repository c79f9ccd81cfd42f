"""The workload of `run` and `tokenize`: a batch of fresh synthetic prompts, or a pass over a data set."""

from os.path import commonprefix

from tokenpace.errors import MeasureError
from tokenpace.plan.options import Plan
from tokenpace.prompts.corpus import Corpus, built_in_text
from tokenpace.prompts.dataset import Dataset
from tokenpace.prompts.synthetic import Alphabet, Lengths, SyntheticRequests
from tokenpace.records import Case, Job, Request, Run, fits_context
from tokenpace.worker.handle import Worker
from tokenpace.workloads import Notify, Source, Workload, check_batch_tokens
from tokenpace.workloads.dataset import DatasetWorkload


def create(plan: Plan, run: Run, source: Source | None, notify: Notify) -> Workload:
    if isinstance(source, Dataset):
        return DatasetWorkload(plan, source, notify)
    return SyntheticWorkload(plan.seed, uses_real_text=bool(run.experiment.options.get("corpus")))


class SyntheticWorkload:
    """A trial is one batch of prompts: random tokens, or random passages of real text."""

    def __init__(self, seed: int, uses_real_text: bool = False) -> None:
        self._seed = seed
        self._uses_real_text = uses_real_text
        self._corpora: dict[str, Corpus] = {}  # by the digest of a vocabulary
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
        alphabet = self._corpus(worker, prompt) or self._shared(worker.alphabet)
        seed = f"{self._seed}/{case}/{key}"
        lengths = (Lengths.of(case, name, seed, size) for name in ("prompt_tokens", "generation_tokens"))
        return Job(case, SyntheticRequests(alphabet, seed, size, *lengths))

    def _corpus(self, worker: Worker, prompt_tokens: int) -> Corpus | None:
        """Return the real text in this worker's tokens, if the run is to use it and the model has a tokenizer."""
        if not (self._uses_real_text and (vocabulary := worker.loaded.vocabulary)):
            return None
        if vocabulary not in self._corpora:
            ids, other = (Request(one, 0).ids for one in worker.encode([built_in_text(), "0"], {}))
            opening = list(commonprefix([ids, other]))  # noqa: RUF071
            self._corpora[vocabulary] = Corpus(opening, ids[len(opening) :])
        self._corpora[vocabulary].check_length(prompt_tokens)
        return self._corpora[vocabulary]

    def _shared(self, own: Alphabet) -> Alphabet:
        """Return the first alphabet seen that suits this engine too, so that variants get identical prompts."""
        for alphabet in self._alphabets:
            if alphabet == own or alphabet.serves(own):
                return alphabet
        self._alphabets.append(own)
        return own

"""Prompts for a server, made unique so that they do not hit its prefix cache by accident."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from uuid import uuid4

from tokenpace.metrics.formulas import arrivals
from tokenpace.plan.options import LoadPlan
from tokenpace.prompts.chats import ServerLexicon, SharedPrefixes, SyntheticChats
from tokenpace.prompts.synthetic import Lengths
from tokenpace.records import Case, Request, Run
from tokenpace.records.experiment import NO_SALT
from tokenpace.worker.handle import Worker

_WARM_UP_TOKENS, _WARM_UP_ANSWER = 64, 16


class ServerPrompts:
    """Draws a load test's requests, with a seed that differs for each run, variant, case and trial."""

    def __init__(self, plan: LoadPlan, run: Run) -> None:
        self._plan = plan
        self._run = run
        # A server outlives a run and remembers its prompts, so they are new each run unless the user fixes the salt.
        self._run_seed = f"{plan.seed}/{plan.salt or uuid4().hex}"
        self.is_salted = plan.salt != NO_SALT
        self._attempts = Counter[str]()
        # A resumed run repeats the trial that was cut short, and must not find its prompts in the cache.
        self._resumed = f"/{starts}" if (starts := sum(map(len, run.starts.values()))) else ""
        # Nor may one variant find another's prompts in the cache, so those that share a server are numbered.
        servers = [_address(variant.settings.get("url")) for variant in run.experiment.variants]
        self._number_at_server = {
            name: servers[:place].count(server) if server else 0
            for place, (name, server) in enumerate(zip(run.experiment.names, servers, strict=True))
        }

    @property
    def variants_share_a_server(self) -> bool:
        return any(self._number_at_server.values())

    def new_seed(self, worker: Worker, case: Case, key: str) -> str:
        """Return the seed of a job's text. Asking again, as for a trial that is measured afresh, gives another."""
        seed = self._seed(worker, case, key)
        self._attempts[attempt := f"{worker.variant}/{seed}"] += 1
        return f"{seed}/{self._attempts[attempt]}"

    def _seed(self, worker: Worker, case: Case, key: str) -> str:
        return f"{self._run_seed}{self._resumed}/{self._number_at_server[worker.variant]}/{case}/{key}"

    def prefixes(self, worker: Worker, case: Case) -> SharedPrefixes | None:
        """Return the case's system prompts. They last from trial to trial, as a real service's stay in its cache."""
        plan, seed = self._plan, self._seed(worker, case, "prefix")
        if not plan.shared_prefix:
            return None
        taken = sum(len(arrivals(trial)) for trial in self._run.all_trials([worker.variant], case))
        return SharedPrefixes(lexicon_of(worker), seed, plan.prefixes, plan.shared_prefix, taken)

    def requests(self, worker: Worker, case: Case, key: str, count: int) -> SyntheticChats:
        turns = self._plan.turns if isinstance(self._plan.turns, int) else None
        # Variants differ in their text where they share a server, but never in their lengths.
        seed, requests = f"{self._plan.seed}/{case}/{key}", count * (turns or 1)
        prompts, answers = (Lengths.of(case, name, seed, requests) for name in ("prompt_tokens", "generation_tokens"))
        lexicon, prefixes = lexicon_of(worker), self.prefixes(worker, case)
        return SyntheticChats(lexicon, self.new_seed(worker, case, key), count, prompts, answers, prefixes, turns)

    def warm_up(self, worker: Worker, case: Case, key: str, count: int) -> Sequence[Request]:
        """Return warm-up requests with the case's longest prompt and answer lengths.

        They are synthetic even beside a data set, whose rows would then be in the server's cache.
        """
        prompt, answer = case.prompt_tokens or _WARM_UP_TOKENS, case.generation_tokens or _WARM_UP_ANSWER
        lexicon, seed, prefixes = lexicon_of(worker), self.new_seed(worker, case, key), self.prefixes(worker, case)
        first = prefixes and replace(prefixes, count=1, taken=0)
        return SyntheticChats(lexicon, seed, count, Lengths(prompt, prompt), Lengths(answer, answer), first)


def lexicon_of(worker: Worker) -> ServerLexicon:
    assert isinstance(worker.alphabet, ServerLexicon)
    return worker.alphabet


def _address(url: str | None) -> str | None:
    """Return the host and port, however the URL was spelled."""
    if not url:
        return None
    authority = url.rpartition("://")[2].partition("/")[0]
    return authority.rpartition("@")[2].lower().replace("localhost", "127.0.0.1")

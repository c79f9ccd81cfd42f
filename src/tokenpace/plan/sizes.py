"""Refuses sizes that would fill this machine's memory, or never end, before anything is started.

A local engine's cases are not refused here. One that is too large becomes a row that says so, and the others still run.
"""

from tokenpace.errors import InputError
from tokenpace.plan.options import LoadPlan, Plan
from tokenpace.records import Case, Variant

MAX_REQUEST_TOKENS = 1 << 24  # more than any model's context
MAX_TOKENS_AT_ONCE = 1 << 30  # in the prompts that a client holds, at several bytes each
MAX_USERS = 1_000_000
MAX_REPEATS = 1_000_000  # of trials or rounds
MAX_WARM_UPS = 10_000
MAX_THREADS = 4096


def check_sizes(plan: Plan, variants: list[Variant], cases: list[Case]) -> None:
    """Raise `InputError` for a size that is past its limit."""
    _check("--warmup", plan.warmup, MAX_WARM_UPS)
    _check("-n", plan.num_trials, MAX_REPEATS)
    _check("--rounds", plan.rounds, MAX_REPEATS)
    for variant in variants:
        _check("threads", variant.settings.get("threads"), MAX_THREADS)
    if not isinstance(plan, LoadPlan):
        return
    prefix, turns = plan.shared_prefix or 0, plan.turns if isinstance(plan.turns, int) else 1
    _check("--shared-prefix", prefix, MAX_REQUEST_TOKENS)
    _check("--prefixes times --shared-prefix", plan.prefixes * prefix, MAX_TOKENS_AT_ONCE)
    for case in cases:
        _check("-p", case.prompt_tokens, MAX_REQUEST_TOKENS)
        _check("-g", case.generation_tokens, MAX_REQUEST_TOKENS)
        _check("-c", case.concurrency, MAX_USERS)
        longest = prefix + turns * (case.prompt_tokens or 0)
        _check("a request's length in tokens", longest, MAX_REQUEST_TOKENS)
        _check("-c times a request's length in tokens", (case.concurrency or 1) * longest, MAX_TOKENS_AT_ONCE)


def _check(what: str, size: object, limit: int) -> None:
    if isinstance(size, int) and size > limit:
        raise InputError(f"{what} is {size:,}, and the limit is {limit:,}")

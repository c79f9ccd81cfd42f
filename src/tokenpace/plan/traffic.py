"""Checks that the options which describe a server's traffic go together."""

from tokenpace.errors import InputError
from tokenpace.meters.cpu import usable_cores
from tokenpace.naming import flag_name
from tokenpace.plan.options import LoadPlan

_GIVEN_BY_A_TRACE = (
    *("prompt_tokens", "generation_tokens", "concurrency", "rate", "arrivals", "requests", "duration", "cases"),
    *("dataset", "shared_prefix", "turns", "think_time"),
)
MAX_TURNS = 1000
MAX_CLIENTS = 512
_CLIENTS_ON_ANY_MACHINE = 16


def check_traffic(plan: LoadPlan) -> None:
    """Raise `InputError` if an option contradicts another, or would have no effect without one."""
    given = {name for name in plan.model_fields_set if getattr(plan, name)}
    if plan.trace:
        _check_trace(plan, given)
    elif "speed" in given or plan.find == "speed":
        raise InputError("a speed is that of a trace's replay: add --trace")
    if "prefixes" in given and not plan.shared_prefix:
        raise InputError("--prefixes counts the shared prefixes: add --shared-prefix")
    if plan.turns == "all" and not plan.dataset:
        raise InputError("--turns all plays a data set's conversations: add --dataset, or give a number of turns")
    if isinstance(plan.turns, int) and plan.turns > MAX_TURNS:
        raise InputError(f"that is {plan.turns:,} turns, and the limit is {MAX_TURNS:,}")
    has_rate = plan.rate or plan.find == "rate" or any("rate" in case for case in plan.cases)
    if plan.think_time and has_rate and not plan.turns:
        raise InputError("with a rate, --think-time is the pause between a conversation's turns: add --turns")
    if plan.interleave == "steps" and (name := _first_given(given, "trace", "turns", "think_time", "find")):
        raise InputError(f"{_flag(name)} cannot pause for another variant's turn: leave out --interleave steps")
    _check_clients(plan)
    if plan.find:
        _check_search(plan, given)
    elif name := _first_given(given, "max_level", "max_search_time"):
        raise InputError(f"{_flag(name)} bounds a search: add --find")


def _first_given(given: set[str], *names: str) -> str | None:
    return next((name for name in names if name in given), None)


def _check_trace(plan: LoadPlan, given: set[str]) -> None:
    if name := _first_given(given, *_GIVEN_BY_A_TRACE):
        hint = "; --samples N takes its first rows" if name in ("requests", "duration") else ""
        raise InputError(f"--trace gives the arrivals and the lengths, so {_flag(name)} cannot go with it{hint}")
    if plan.samples == "batch":
        raise InputError("a trace has no batches: give --samples a number of rows")


def _check_clients(plan: LoadPlan) -> None:
    if (plan.clients > 1 or plan.ray) and plan.interleave == "steps":
        raise InputError("--clients and --ray cannot pause for another variant's turn: leave out --interleave steps")
    if not plan.ray and plan.clients > max(_CLIENTS_ON_ANY_MACHINE, cores := len(usable_cores())):
        raise InputError(f"{plan.clients:,} clients need a core each, and this machine has {cores}: see --ray")
    if plan.clients > MAX_CLIENTS:
        raise InputError(f"that is {plan.clients:,} clients, and the limit is {MAX_CLIENTS:,}")


def _check_search(plan: LoadPlan, given: set[str]) -> None:
    assert plan.find
    if not plan.slo:
        raise InputError("--find needs limits to search against: add --slo, such as --slo ttft.p90=1s,tpot=100ms")
    if plan.trace and plan.find != "speed":
        raise InputError("a trace sets its own arrivals: use --find speed")
    if name := _first_given(given - {plan.find}, "concurrency", "rate"):
        raise InputError(f"--find {plan.find} sets the load, so {_flag(name)} cannot go with it")
    if len(getattr(plan, plan.find)) > 1:
        raise InputError(f"with --find, {_flag(plan.find)} is where the search starts: give one value")
    if any(key in ("concurrency", "rate", "speed") for case in plan.cases for key in case):
        raise InputError("--find sets the load, so [[cases]] may give only lengths")
    if (plan.rounds or 1) > 1:
        raise InputError("--find does not restart its servers: leave out --rounds")
    if plan.has_gate():
        raise InputError("a gate compares variants at the same load, and --find gives each its own")
    if plan.find == "concurrency" and (plan.requests or plan.samples == "batch"):
        raise InputError("--find concurrency needs more requests as it adds users: leave their number to it")


def _flag(name: str) -> str:
    return "[[cases]]" if name == "cases" else flag_name(name)

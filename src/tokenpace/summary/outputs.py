"""Whether two variants gave the same tokens."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from os.path import commonprefix

from scipy.special import bdtrc

from tokenpace.records import MARK_WIDTH, Notice, Settings, Trace, Trial
from tokenpace.summary.schema import Outputs

Fingerprints = set[tuple[str, str]]

# How often a token may differ when all before it were the same: by rounding alone, and between two precisions.
_ROUNDING_RATE, _QUANTIZING_RATE = 0.2, 0.6
_PRECISION_SETTINGS = ("quantization", "quantize_activations", "kv_cache", "dtype", "engine")
_OPENING_TOKENS = 4  # Later ones say little, since a model that has begun to repeat itself agrees with any other.
_DOUBT = 0.05
_LEAST_COMPARED = 8  # tokens


def is_repeatable(settings: Settings) -> bool:
    return not (settings.get("random_weights") or settings.get("generate.do_sample"))


def fingerprints(first: Iterable[Trial], second: Iterable[Trial]) -> Fingerprints:
    """Pair up the fingerprints of each request. They form a set, as each pass over real prompts repeats the last."""
    twins = {(trial.round, trial.index): trial for trial in second}
    return {
        _comparable(one, other)
        for trial in first
        if (twin := twins.get((trial.round, trial.index)))
        for one, other in _same_requests(trial, twin)
        if one.fingerprint and other.fingerprint
    }


def _same_requests(trial: Trial, twin: Trial) -> Iterable[tuple[Trace, Trace]]:
    """Pair up two trials' traces. Those of several clients, or of conversations, are not in the job's order."""
    if all(_number(trace) is None for one in (trial, twin) for trace in islice(one.traces, 1)):
        return zip(trial.traces, twin.traces, strict=False)
    others = {number: replace(trace, ticks=(), tick_tokens=None) for number, trace in _numbered(twin)}
    return ((trace, others[number]) for number, trace in _numbered(trial) if number in others)


def _numbered(trial: Trial) -> Iterable[tuple[int, Trace]]:
    places = enumerate(trial.traces)
    return ((place if (own := _number(one)) is None else own, one) for place, one in places if one.fingerprint)


def _number(trace: Trace) -> int | None:
    return trace.conversation if trace.number is None else trace.number


def _comparable(one: Trace, other: Trace) -> tuple[str, str]:
    """Cut two fingerprints to the part that can be compared.

    llama-server keeps some ids to itself, and ignores EOS by never choosing it. Neither is a difference.
    """
    assert one.fingerprint and other.fingerprint
    if one.known_tokens is None and other.known_tokens is None:
        return one.fingerprint, other.fingerprint
    limits = [limit for trace in (one, other) for limit in (trace.known_tokens, trace.ignored_eos_at)]
    width = (1 + min(limit for limit in limits if limit is not None)) * MARK_WIDTH
    return one.fingerprint[:width], other.fingerprint[:width]


def same_prompts(pairs: Fingerprints) -> bool:
    return all(one[:MARK_WIDTH] == other[:MARK_WIDTH] for one, other in pairs)


def _tokens(marks: str) -> int:
    return len(marks) // MARK_WIDTH - 1  # the first mark is the prompt's


def _agreed(pair: tuple[str, str]) -> int:
    """How many tokens two outputs share before they part."""
    return _tokens(commonprefix(pair))  # noqa: RUF071


def agreement(pairs: Fingerprints) -> Outputs | None:
    """How far the outputs agree, or None if the prompts differed or nothing was generated."""
    if not same_prompts(pairs) or not (pairs := {pair for pair in pairs if _tokens(max(pair, key=len))}):
        return None
    partings = [_agreed(pair) + 1 for pair in pairs if pair[0] != pair[1]]
    return Outputs(
        requests=len(pairs),
        identical_share=1 - len(partings) / len(pairs),
        token_share=sum(map(_agreed, pairs)) / max(1, sum(max(map(_tokens, pair)) for pair in pairs)),
        first_parting=min(partings, default=None),
    )


def _partings(pairs: Fingerprints) -> tuple[int, int]:
    """Return how many outputs part, and how many tokens had the chance to be the first that differs."""
    differing = sum(one != other for one, other in pairs)
    return differing, differing + sum(map(_agreed, pairs))


def part_at_once(pairs: Fingerprints, first: Settings, second: Settings) -> bool:
    """Return whether two variants' outputs part in their first tokens more often than rounding can explain."""
    width = (1 + _OPENING_TOKENS) * MARK_WIDTH
    differing, compared = _partings({(one[:width], other[:width]) for one, other in pairs})
    is_same_precision = all(first.get(key) == second.get(key) for key in _PRECISION_SETTINGS)
    is_frequent = differing > (_ROUNDING_RATE if is_same_precision else _QUANTIZING_RATE) * compared
    return same_prompts(pairs) and is_frequent and float(bdtrc(differing - 1, compared, _ROUNDING_RATE)) < _DOUBT


def difference(pairs: Fingerprints, unit: str, first: Settings, second: Settings) -> Notice | None:
    """Warn of outputs that differ, and tell rounding from a fault.

    It goes by how often a token differs when all before it were the same.
    """
    outputs = agreement(pairs)
    if not outputs or outputs["first_parting"] is None:
        return None
    differing, compared = _partings(pairs)
    if part_at_once(pairs, first, second):
        cause = "fault"
    elif compared < _LEAST_COMPARED:
        cause = "too_few"
    else:
        cause = "suspect" if differing > _ROUNDING_RATE * compared else "rounding"
    facts = {"differing": differing, "requests": len(pairs), "first": outputs["first_parting"], "unit": unit}
    return Notice(f"outputs_differ.{cause}", facts | {"share": outputs["token_share"]})

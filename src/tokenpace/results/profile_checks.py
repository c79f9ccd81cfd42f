"""Checks that a profile's records make sense. They raise ValueError."""

from tokenpace.records import Run
from tokenpace.records.profile import OperatorTimes, PartTimes

_SHORTEST, _LARGEST = 1e-9, 1e30


def check_profile(record: PartTimes | OperatorTimes, run: Run) -> None:
    if not run.trials(record.variant, record.case):
        raise ValueError("a profile is of a row that has no trial")
    if not any(one.parts and one.phase == "prefill" for one in record.passes):
        raise ValueError("a profile has no profiled prefill")
    totals = [one.seconds for one in record.passes]
    amounts = [amount for one in record.passes for amount in (one.batch, one.step, one.cache_bytes or 0)]
    for parts in (one.parts for one in record.passes if one.parts is not None):
        totals.append(sum(parts.values()))
        amounts += parts.values()
    if isinstance(record, PartTimes):
        amounts.append(record.cost_s)
        for weights in record.weights.values():
            share = weights.active_share or 0
            amounts += [weights.dense_bytes, weights.expert_bytes, share, 1 - share]
    else:
        amounts += [operator.seconds for operator in record.operators]
    if min(totals) < _SHORTEST or not all(0 <= amount < _LARGEST for amount in totals + amounts):
        raise ValueError("a profile has a time or a size that is impossible")

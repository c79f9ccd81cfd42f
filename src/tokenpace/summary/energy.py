"""What a row's energy figures cover, or why it has none."""

from collections.abc import Sequence

from tokenpace.metrics.formulas import total_s
from tokenpace.metrics.values import values
from tokenpace.records import EnergySource, Loaded, Trial
from tokenpace.summary.schema import Energy


def coverage(loaded: Loaded, trials: Sequence[Trial]) -> Energy:
    source = loaded.energy
    if not trials:
        return Energy(covers=None, reason="nothing was measured")
    if not isinstance(source, EnergySource):
        return Energy(covers=None, reason=source or "this results file has no record of it")
    if values("joules_per_token", trials):
        return Energy(covers=source.covers, reason=None)
    if any((total_s(trial) or 0) >= source.least_seconds for trial in trials):
        return Energy(covers=None, reason="the energy counter stood still, or could not be read")
    return Energy(covers=None, reason=f"the counter needs trials of at least {source.least_seconds:g} s, so raise -g")

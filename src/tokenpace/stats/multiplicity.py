"""The error rate of each interval, when a run gives many."""

from collections.abc import Mapping

from tokenpace.metrics.table import judged
from tokenpace.records import CommandName, Experiment
from tokenpace.stats.intervals import ALPHA


def shared_alpha(command: CommandName, lengths: Mapping[int | None, int], pairs: int) -> float:
    """Bonferroni's share of 5%, so that all the intervals of so many pairs of variants hold together at 95%.

    `lengths` counts the cases by the tokens that they generate, which decide what is judged.
    """
    intervals = sum(cases * len(judged(command, length)) for length, cases in lengths.items())
    return ALPHA / max(1, pairs * intervals)


def paired_alpha(experiment: Experiment) -> float:
    """The error rate of each interval in a run that compares every variant with the first."""
    return shared_alpha(experiment.command, experiment.generation_lengths, len(experiment.variants) - 1)

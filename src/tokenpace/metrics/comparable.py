"""Which metrics mean the same thing for two variants, and so can be given a verdict."""

from collections.abc import Sequence
from math import ceil, isclose
from statistics import median

from tokenpace.metrics.deviations import Kind
from tokenpace.metrics.formulas import arrivals, completed, decode_seconds, prefill_seconds, total_s
from tokenpace.metrics.table import METRICS, Metric, judged
from tokenpace.records import Case, CommandName, Trial

_MOST_UNEQUAL = 0.05  # the relative difference allowed between two open-loop trials' request counts
_MOST_OVERLAP = 1.1  # the limit on (prefill time + decode time) / trial duration


def comparable(command: CommandName, first: Sequence[Trial], second: Sequence[Trial]) -> list[Metric]:
    """Return the metrics by which two variants' trials of one case can be compared."""
    metrics = judged(command, first[0].case.generation_tokens)
    if first[0].case.rate and not isclose(_usual_arrivals(first), _usual_arrivals(second), rel_tol=_MOST_UNEQUAL):
        # Ramp-up and drain are a larger part of a shorter trial, so its throughput is lower on the same server.
        return [metric for metric in metrics if metric.phase]
    if phases_differ(first, second):
        return [metric for metric in metrics if not metric.phase]
    if METRICS["tokenize_tps"] in metrics and _prompt_lengths(first[0]) != _prompt_lengths(second[0]):
        return [METRICS["tokenize_mb_per_s"]]  # cutting the same text into more tokens is not being faster
    return metrics


def dependencies(metric: Metric, case: Case) -> tuple[Kind, ...]:
    """Return the amounts of work that a metric depends on in this case."""
    # Where requests share a server they wait for each other's answers, so shorter answers bring first tokens sooner.
    are_queued = metric.phase == "prefill" and bool(case.rate or case.speed or (case.concurrency or 1) > 1)
    return (*metric.depends_on, "generated_tokens") if are_queued else metric.depends_on


def phases_differ(first: Sequence[Trial], second: Sequence[Trial]) -> bool:
    """Return whether the variants batch in ways that give "prefill" and "decode" different meanings.

    A static batch prefills all its requests and then decodes them. With continuous batching a request starts as
    another ends, so its prefill shares the device with the others' decoding, and each phase's time holds some of the
    other's.
    """
    if (first[0].case.batch_size or 1) == 1:
        return False
    return mixes_phases(first) != mixes_phases(second)


def phases_overlap(trials: Sequence[Trial]) -> bool:
    """Return whether much of the time went on some requests prefilling while others decoded."""

    def overlap(trial: Trial) -> float:
        if "phase_overlap" not in trial.cache:
            traces = completed(trial)
            trial.cache["phase_overlap"] = (prefill_seconds(traces) + decode_seconds(traces)) / (total_s(trial) or 1)
        return trial.cache["phase_overlap"] or 0

    return median(map(overlap, trials)) > _MOST_OVERLAP


def mixes_phases(trials: Sequence[Trial]) -> bool:
    """Return whether requests start one by one as others end, or prefill while others decode."""
    traces, size = trials[0].traces, trials[0].case.batch_size or 1
    is_continuous = len(traces) > size and len({trace.sent for trace in traces}) > ceil(len(traces) / size)
    return is_continuous or phases_overlap(trials)


def _usual_arrivals(trials: Sequence[Trial]) -> float:
    return median(len(arrivals(trial)) for trial in trials)


def _prompt_lengths(trial: Trial) -> list[int]:
    return [trace.prompt_tokens for trace in trial.traces]

"""The warnings of a load test: about its load, its streams and its client."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenpace.commands import COMMANDS
from tokenpace.metrics.failures import errors, failed_requests
from tokenpace.metrics.formulas import Floats, completed, finished
from tokenpace.metrics.requests import Requests, median_count
from tokenpace.metrics.values import of_trial
from tokenpace.records import Case, Notice, Run, Trial, first_few, notice
from tokenpace.records.trace import OUTGREW_CONTEXT, PAST_CONTEXT
from tokenpace.summary.noise import LEAST_WALL_SECONDS
from tokenpace.summary.schema import Row

_MOST_BUSY = 0.9
_MOST_WAIT_SECONDS = 0.5
_TEMPLATE_TOKENS = 64  # A template's opening is in the cache, beyond any sharing that was asked for.
_UNASKED_HITS = 0.02
_MOST_LENGTH_ERROR = 0.1


def _is_saturated(trial: Trial) -> bool:
    """Return whether the client fell far enough behind to move the trial's figures."""
    if not (traces := completed(trial)):
        return False
    ttft = float(np.median(traces.first_tick - traces.start))
    limits = {
        "client_cores": _MOST_BUSY,
        "client_lag_mean_s": max(0.001, 0.01 * ttft),
        "client_lag_p99_s": max(0.005, 0.1 * ttft),
    }
    return any(trial.readings.get(name, 0) > limit for name, limit in limits.items())


def _is_crowded(trial: Trial) -> bool:
    """Return whether several clients filled a machine's cores. Each may keep up, while they starve a server there."""
    own, busy, wall = (trial.readings.get(key, 0) for key in ("worker_cpu_s", "machine_cpu_s", "wall_s"))
    is_full = wall > LEAST_WALL_SECONDS and busy > _MOST_BUSY * wall * trial.readings.get("cores", inf)
    return bool(trial.part_readings) and is_full and own > busy / 2


def traffic_notices(run: Run, rows: Sequence[Row]) -> list[Notice]:
    """Return a load test's warnings, one of each code for each variant."""
    if not COMMANDS[run.experiment.command].measures_a_server:
        return []
    notices = []
    for name in run.experiment.names:
        trials = [trial for case in run.experiment.cases for trial in run.shown_trials(name, case)]
        found = [
            *_trace_problems(list(map(completed, trials))),
            *_other_lengths(trials, run.experiment.options.get("shared_prefix") or 0),
            *_saturation(trials),
            *_late_starts(trials),
            *_too_long(trials),
            *_unsettled(run, [one for one in rows if one["variant"] == name]),
        ]
        has_repeats = 0 < run.experiment.options.get("dataset_rows", 0) < run.requests_sent(name)
        if has_repeats and all(one.code != "cached_prompt" for one in found):
            found.append(notice("cached_prompt.repeated"))
        tolerated = Counter[str]()
        for row in rows:
            if row["status"] == "ok" and row["variant"] == name:
                tolerated.update(row["failures"])
        if tolerated:
            found.append(notice("requests_failed", causes=dict(tolerated)))
        notices += [replace(one, variant=name) for one in found]
    return notices


def _other_lengths(trials: Sequence[Trial], shared_prefix: int) -> Iterator[Notice]:
    """Warn if, by the server's count, synthetic prompts were far from the length that names their row."""
    for trial in trials:
        if not (top := trial.case.prompt_tokens):
            continue
        requests = completed(trial)
        # A later turn holds the earlier ones too.
        lengths = requests.prompt_tokens[~requests.is_estimated & (requests.turn <= 1)]
        least = (1 - _MOST_LENGTH_ERROR) * ((trial.case.min_prompt_tokens or top) + shared_prefix)
        most = (1 + _MOST_LENGTH_ERROR) * (top + shared_prefix)
        if len(lengths) and not least <= (counted := median_count(lengths)) <= most:
            asked = trial.case.size_text("prompt_tokens") + (f" + {shared_prefix:,}" if shared_prefix else "")
            yield notice("prompt_length", asked=asked, counted=counted)
            return


def _saturation(trials: Sequence[Trial]) -> Iterator[Notice]:
    """Warn if the client was the bottleneck in some trials."""
    if late := list(filter(_is_saturated, trials)):
        worst = max(late, key=lambda trial: trial.readings.get("client_lag_p99_s", 0))
        yield notice("client_saturated", late=len(late), trials=len(trials), case=str(worst.case), **worst.readings)
    elif crowded := list(filter(_is_crowded, trials)):
        yield notice("client_saturated.crowded", late=len(crowded), trials=len(trials), case=str(crowded[0].case))


def _late_starts(trials: Sequence[Trial]) -> Iterator[Notice]:
    """Warn if the client took so long to start requests that the server was under less load than the case says."""

    def is_late(trial: Trial) -> bool:
        cycle = (of_trial("latency_ms", trial) or 0) / 1000
        mean, longest = (trial.readings.get(f"client_wait_{name}_s", 0) for name in ("mean", "longest"))
        return mean > max(0.01, 0.03 * cycle) or longest > max(_MOST_WAIT_SECONDS, 0.1 * cycle)

    if late := list(filter(is_late, trials)):
        worst = max(late, key=lambda trial: trial.readings["client_wait_longest_s"])
        waits = {f"{name}_ms": 1000 * worst.readings[f"client_wait_{name}_s"] for name in ("mean", "longest")}
        yield notice("late_starts", case=str(worst.case), **waits)


def _too_long(trials: Sequence[Trial]) -> Iterator[Notice]:
    """Name the conversations and the trace's rows that the server refused as too long."""
    causes = failed_requests(trials)
    if OUTGREW_CONTEXT in causes:
        failed = (trace for one in (Requests.of(trial.traces) for trial in trials) for trace in one.where(one.is_error))
        turn = min(trace.turn or 0 for trace in failed if (trace.error or "").startswith(OUTGREW_CONTEXT))
        yield notice("outgrew_context", count=causes[OUTGREW_CONTEXT], turn=turn)
    if PAST_CONTEXT in causes:
        refusals = (error for trial in trials for error in errors(trial) if error.startswith(f"{PAST_CONTEXT}: "))
        yield Notice("rows_skipped.refused", first_few(list(dict.fromkeys(one.split(": ")[1] for one in refusals))))


def overloaded(rows: Sequence[Row]) -> list[Row]:
    """Return the rows whose queue grew, from the lowest level up."""
    return sorted((row for row in rows if row.get("queue_growing")), key=lambda row: Case(**row["case"]).level)


def _unsettled(run: Run, rows: Sequence[Row]) -> Iterator[Notice]:
    """Warn of rows that have no steady state, or were cut short. A search's failing probes are meant to be so."""
    if partial := [row for row in rows if row["partial"]]:
        yield notice("partial_trial", case=str(Case(**partial[0]["case"])), requests=partial[0]["counts"]["requests"])
    for row in rows if not run.finished else ():
        if row["trials"] and (parts := run.partial_trials(row["variant"], case := Case(**row["case"]))):
            yield notice("partial_trial.unused", case=str(case), requests=len(finished(parts[-1])))
    if run.experiment.is_search:
        rows = [row for row in rows if row["slo"] and row["slo"]["met"]]
    if growing := overloaded(rows):
        lowest = growing[0]
        served = lowest["metrics"]["steady_requests_per_s"]["value"]
        yield notice("queue_growing", case=str(Case(**lowest["case"])), others=len(growing) - 1, served=served)
    measured = [row for row in rows if row["status"] == "ok" and not row["partial"]]
    if short := [row for row in measured if row["metrics"]["steady_tps"]["value"] is None and not row["queue_growing"]]:
        kind = "not_steady.trace" if "speed" in short[0]["case"] else "not_steady"
        yield notice(kind, case=str(Case(**short[0]["case"])), others=len(short) - 1)


def _trace_problems(groups: Sequence[Requests]) -> Iterator[Notice]:
    """Warn of answers that were not streamed as they were generated, and of counts that show less work than asked."""

    def added_up(amounts: Callable[[Requests], NDArray[Any]]) -> int:
        return sum(int(amounts(one).sum()) for one in groups)

    total = sum(map(len, groups))
    if buffered := added_up(lambda one: one.is_held_back & ~one.is_hidden):
        yield notice("buffered_stream", count=buffered, total=total)
    if hidden := added_up(lambda one: one.is_hidden):
        yield notice("hidden_output", count=hidden, total=total)
    if estimated := added_up(lambda one: one.is_estimated):
        yield notice("estimated_tokens.no_usage", count=estimated, total=total)
    if short := added_up(_are_short):
        lengths = np.concatenate([one.generated_tokens[_are_short(one)] for one in groups])
        yield notice("short_output", count=short, total=total, median=median_count(lengths))
    if cut := added_up(_are_cut):
        first = next(trace for one in groups for trace in one.where(_are_cut(one)))
        example = {"counted": first.prompt_tokens, "sent": first.least_prompt_tokens}
        yield notice("truncated_prompt", count=cut, total=total, **example)
    cached, tokens = added_up(_unasked_hits), added_up(lambda one: one.prompt_tokens)
    if added_up(lambda one: ~np.isnan(one.shared_tokens)):
        if cached > _UNASKED_HITS * tokens:
            yield notice("cached_prompt.unasked", share=cached / max(cached, tokens))
    elif cached:
        yield notice("cached_prompt", share=cached / max(cached, tokens))


def _are_short(requests: Requests) -> NDArray[np.bool_]:
    return requests.generated_tokens < requests.asked_tokens


def _are_cut(requests: Requests) -> NDArray[np.bool_]:
    are_cut: NDArray[np.bool_] = requests.prompt_tokens < 0.97 * requests.least_prompt_tokens - 1
    return are_cut


def _unasked_hits(requests: Requests) -> Floats:
    asked = np.nan_to_num(requests.shared_tokens + _TEMPLATE_TOKENS)
    hits: Floats = np.maximum(0, np.nan_to_num(requests.cached_tokens) - asked)
    return hits

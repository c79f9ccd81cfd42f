"""Whether a level of load meets a run's limits on latency, and if not, which limit it broke."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, floor, isfinite, log

import numpy as np
from scipy.special import bdtrc

from tokenpace.metrics.deviations import work_done
from tokenpace.metrics.failures import failed_requests, row_failure
from tokenpace.metrics.formulas import Floats, arrivals, finished
from tokenpace.metrics.requests import Requests
from tokenpace.metrics.saturation import is_out_of_cpu, is_saturated
from tokenpace.metrics.steady import is_overloaded, steady_state
from tokenpace.metrics.table import METRICS
from tokenpace.records import Case, Experiment, Run, Trace, Trial

# What a level can break, beside the limits themselves.
ERRORS, QUEUE_GROWING, NOT_STEADY = "errors", "queue_growing", "not_steady"
CLIENT, TOO_FEW_USERS = "client", "too_few_users"
NOT_APPLIED = (CLIENT, TOO_FEW_USERS)  # The server was not under the load that the level names.
INCONCLUSIVE = (NOT_STEADY, *NOT_APPLIED)  # The server may well hold a level that missed for these reasons.
EVERY_LIMIT = "every limit"  # the key under which requests that missed any limit on each request are counted

_DOUBT = 0.05  # the greatest chance that a sure judgement is luck
_LEAST_HOPELESS_MISSES = 8
_LOOK_AHEAD = 4  # times the requests so far
_ROUNDING = 1e-9
_LAGS_A_REQUEST = 2  # The client's event loop can delay the sending of a request, and then the reading of a token.


@dataclass(frozen=True)
class Slo:
    """Limits in seconds: on each request, as "ttft", or on a percentile, as "ttft.p90"."""

    limits: dict[str, float]
    target: float  # the share of requests that must meet all the limits of the first kind
    # Users with no think time all send their first request at once. That burst is the client's doing, and would
    # decide a search, so a search leaves it out.
    skips_opening: bool = False

    @classmethod
    def of(cls, experiment: Experiment) -> "Slo | None":
        options = experiment.options
        skips_opening = bool(options.get("find")) and not options.get("think_time")
        return cls(options["slo"], options["slo_target"], skips_opening) if options.get("slo") else None

    def opening(self, case: Case) -> int:
        """How many requests at the start of a trial are not judged."""
        return (case.concurrency or 0) if self.skips_opening else 0

    def judged(self, trial: Trial) -> Sequence[Trace]:
        """The requests of a trial that count: those after its opening, if it has any."""
        traces, opening = finished(trial), self.opening(trial.case)
        return traces[opening:] if 0 < opening < len(traces) else traces

    def allowed(self) -> dict[str, float]:
        """The share of requests that may miss each percentile's limit, and EVERY_LIMIT."""
        shares = {name: 1 - float(name.partition(".p")[2]) / 100 for name in self.limits if "." in name}
        return shares | ({EVERY_LIMIT: 1 - self.target} if len(shares) < len(self.limits) else {})

    def requests_needed(self) -> int:
        """The fewest requests that can show the limits to be met.

        With fewer, a server that misses them could have had no miss at all, more than one time in twenty.
        A target of 100% can never be shown, and is given as many as one of 99.9%.
        """
        return ceil(log(_DOUBT) / log(1 - min(0.99, max(0.001, min(self.allowed().values())))))

    def misses(self, traces: Sequence[Trace], grace: float = 0) -> Counter[str]:
        """Count the requests that missed each limit, given `grace` seconds more. A failed request misses them all."""
        requests = Requests.of(traces)
        for_each_token = grace and grace / np.maximum(1, requests.decoded_tokens)
        missed = {
            name: _seconds(requests, name) > limit + (for_each_token if name.startswith("tpot") else grace)
            for name, limit in self.limits.items()
        }
        missed[EVERY_LIMIT] = np.any([flags for name, flags in missed.items() if "." not in name], axis=0)
        return Counter({name: int(np.count_nonzero(flags)) for name, flags in missed.items()})

    def broken(self, misses: Counter[str], requests: int) -> dict[str, float]:
        """Return the limits that so many misses break, each with the share of requests that may miss it."""
        return {name: share for name, share in self.allowed().items() if misses[name] > share * requests + _ROUNDING}

    def percentile_ms(self, name: str, trials: Sequence[Trial]) -> float | None:
        """The latency that a limit such as "ttft.p90" is held against, or None if the request at that rank has none.

        It is that of one request, with no interpolation, so it is over the limit exactly when the limit is broken.
        """
        seconds = np.concatenate([[], *(_seconds(Requests.of(self.judged(trial)), name) for trial in trials)])
        if not len(seconds):
            return None
        place = max(0, len(seconds) - 1 - floor(self.allowed()[name] * len(seconds) + _ROUNDING))
        found = float(np.partition(seconds, place)[place])
        return 1000 * found if isfinite(found) else None

    def is_hopeless(self, misses: Counter[str], seen: int, planned: int, case: Case) -> bool:
        """Whether a trial that is under way has missed so often that the rest of it need not be sent."""
        horizon = max(planned, seen)
        if not case.speed:  # A trace's traffic varies, so its start does not foretell the rest.
            horizon = min(horizon, _LOOK_AHEAD * seen)
        return any(
            misses[name] >= max(_LEAST_HOPELESS_MISSES, min(2 * share, (1 + share) / 2) * horizon)
            for name, share in self.allowed().items()
        )


@dataclass(frozen=True)
class Judgement:
    """How one row did against the limits."""

    limited_by: str | None  # the limit that it broke, or ERRORS, QUEUE_GROWING or one of INCONCLUSIVE
    is_sure: bool  # It had enough requests for this not to be luck.
    requests: int
    within: dict[str, float]  # the share of requests that were within each limit
    held_back: int = 0  # If it broke a limit on TPOT, how many answers had none, being buffered or hidden.
    deviates: bool = False  # It met the limits, but on other work than was planned.

    @property
    def is_confirmed(self) -> bool:
        return self.is_sure and not self.deviates

    @property
    def is_met(self) -> bool:
        return self.limited_by is None


def judge(run: Run, variant: str, case: Case) -> Judgement | None:
    """Judge a row, or return None if there are no limits or nothing to go by."""
    slo, trials = Slo.of(run.experiment), run.shown_trials(variant, case)
    if not slo or not (trials or run.failure(variant, case)) or run.has_lost_a_client(variant, case):
        return None
    requests, misses = sum(len(slo.judged(trial)) for trial in trials), Counter[str]()
    for trial in trials:
        misses += _trial_misses(trial, slo)
    within = {name: 1 - misses[name] / requests for name in slo.limits} if requests else {}
    if row_failure(run, variant, case):
        sent = sum(len(finished(trial)) for trial in trials)
        return Judgement(ERRORS, _has_too_many_errors(run, variant, case, sent), sent, within)
    if broken := slo.broken(misses, requests):
        # The chance of so many misses from a server that just meets the limit.
        luck = {name: float(bdtrc(misses[name] - 1, requests, share)) for name, share in broken.items()}
        worst = min(luck, key=luck.__getitem__)
        is_sure = luck[worst] < _DOUBT or requests >= slo.requests_needed()
        if _may_be_the_client(trials, slo, requests):
            return Judgement(CLIENT, is_sure, requests, within)
        if worst == EVERY_LIMIT:
            worst = max((name for name in slo.limits if "." not in name), key=misses.__getitem__)
        judged = (Requests.of(slo.judged(trial)) for trial in trials if worst.startswith("tpot"))
        held_back = sum(int(np.count_nonzero(one.is_held_back)) for one in judged)
        return Judgement(worst, is_sure, requests, within, held_back)
    if problem := _load_problem(trials):
        is_client = problem == QUEUE_GROWING and any(map(is_out_of_cpu, trials))
        return Judgement(CLIENT if is_client else problem, False, requests, within)
    work = work_done(run, variant, case)
    if work.deviates_in("concurrency"):
        was_refused = any("backoff_s" in trial.readings for trial in trials)
        is_client = len(arrivals(trials[-1])) >= case.level and not was_refused
        return Judgement(CLIENT if is_client else TOO_FEW_USERS, True, requests, within)
    is_whole = not trials[0].partial  # The requests that a trial never finished may have been the slow ones.
    is_sure = is_whole and requests >= slo.requests_needed()
    return Judgement(None, is_sure, requests, within, deviates=bool(work.deviations))


def _may_be_the_client(trials: Sequence[Trial], slo: Slo, requests: int) -> bool:
    """Return whether a row may have missed its limits only because the client fell behind."""
    if not any(map(is_saturated, trials)):
        return False
    misses = Counter[str]()
    for trial in trials:
        # A client that is out of CPU leaves data unread in its sockets, so its timers do not show how late it is.
        grace = trial.cost_s if is_out_of_cpu(trial) else _LAGS_A_REQUEST * trial.readings.get("client_lag_p99_s", 0)
        misses += slo.misses(slo.judged(trial), grace)
    return not slo.broken(misses, requests)


def _has_too_many_errors(run: Run, variant: str, case: Case, sent: int) -> bool:
    """Whether a failed row had more errors than a server just within --max-error-rate would have by luck."""
    failed = sum(failed_requests(run.shown_trials(variant, case)).values())
    allowed = min(1.0, run.experiment.options.get("max_error_rate", 0))
    return bool(run.failure(variant, case)) or failed == sent or float(bdtrc(failed - 1, sent, allowed)) < _DOUBT


def _trial_misses(trial: Trial, slo: Slo) -> Counter[str]:
    if "misses" not in trial.cache:
        trial.cache["misses"] = slo.misses(slo.judged(trial))
    misses: Counter[str] = trial.cache["misses"]
    return misses


def _load_problem(trials: Sequence[Trial]) -> str | None:
    """Why an open loop's latencies say nothing of what they would be if it went on."""
    if trials[0].case.concurrency:
        return None
    return QUEUE_GROWING if is_overloaded(trials) else None if steady_state(trials) else NOT_STEADY


def _seconds(requests: Requests, name: str) -> Floats:
    """Each request's latency, as the limit of this name judges it.

    It is infinite for one that failed, or that its delivery made unmeasurable. It is minus infinity for one that has
    no such latency, as an answer of one token has no TPOT.
    """
    formula = METRICS[f"{name.partition('.')[0]}_ms"].per_request
    assert formula
    seconds = formula(requests)
    is_unknown = np.isnan(seconds)
    is_missed = (requests.tick_count == 0) | (is_unknown & requests.is_held_back)
    return np.where(is_missed, np.inf, np.where(is_unknown, -np.inf, seconds))

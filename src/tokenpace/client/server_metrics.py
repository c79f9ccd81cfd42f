"""Turns the Prometheus page of vLLM, SGLang or llama-server into readings that mean the same for each."""

import re
from collections import defaultdict
from dataclasses import dataclass, fields
from math import isfinite
from statistics import fmean

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from tokenpace.records import Series

# Where a reading has several names, the later ones are from older releases, and a page may have both.
_NAMES = {
    "running": ("vllm:num_requests_running", "sglang:num_running_reqs", "llamacpp:requests_processing"),
    "waiting": ("vllm:num_requests_waiting", "sglang:num_queue_reqs", "llamacpp:requests_deferred"),
    "kv_cache_share": (
        "vllm:kv_cache_usage_perc",
        "sglang:token_usage",
        "vllm:gpu_cache_usage_perc",
        "llamacpp:kv_cache_usage_ratio",
    ),
    "prefix_hit_tokens": (
        "vllm:prefix_cache_hits_total",
        "sglang:cached_tokens_total",
        "vllm:gpu_prefix_cache_hits_total",
    ),
    "external_hit_tokens": ("vllm:external_prefix_cache_hits_total",),
    "prefix_query_tokens": (
        "vllm:prefix_cache_queries_total",
        "sglang:prompt_tokens_total",
        "vllm:gpu_prefix_cache_queries_total",
    ),
    "preemptions": ("vllm:num_preemptions_total", "sglang:num_retracted_requests_total"),
}
# Most of a page is histograms, which are slow to parse. Some exporters write the colon as an underscore.
_ANY_NAME = "|".join(name.replace(":", "[:_]") for names in _NAMES.values() for name in names)
_WANTED_LINE = re.compile(rf"^(?:{_ANY_NAME})[{{ \t].*", re.MULTILINE)
# SGLang's ranks of one replica all report the same requests. Replicas differ in other labels, such as dp_rank.
_RANK_LABELS = {"tp_rank", "pp_rank", "moe_ep_rank"}


class PageError(Exception):
    """A metrics page cannot be had or understood. The message says why."""


@dataclass(frozen=True)
class ServerReading:
    """The whole server's state at one moment. What it does not report is None."""

    running: float | None = None
    waiting: float | None = None
    kv_cache_share: float | None = None  # from 0 to 1
    # These three count from the server's start.
    prefix_hit_tokens: float | None = None
    prefix_query_tokens: float | None = None
    preemptions: float | None = None


@dataclass(frozen=True)
class ServerMetrics:
    """A trial's readings with their `perf_counter` times, and why any are missing."""

    times: list[float]
    readings: list[ServerReading]
    failures: dict[str, int]  # how many fetches failed for each cause

    def series(self) -> Series | None:
        """Return a column for the times and one for each thing that the server reported, or None if there is none."""
        columns = {one.name: [getattr(reading, one.name) for reading in self.readings] for one in fields(ServerReading)}
        reported = {name: values for name, values in columns.items() if any(value is not None for value in values)}
        return {"time_s": list(self.times), **reported} if reported else None


def parse_page(page: bytes) -> ServerReading:
    """Read a page in Prometheus's text format. Raises PageError if it has no reading."""
    wanted = "\n".join(_WANTED_LINE.findall(page.decode(errors="replace")))
    samples: dict[str, list[Sample]] = defaultdict(list)
    try:
        for family in text_string_to_metric_families(wanted):
            for sample in family.samples:
                if isfinite(sample.value):
                    samples[sample.name.replace(":", "_")].append(sample)
    except (ValueError, IndexError, OverflowError):
        raise PageError("the page is not in Prometheus's text format") from None
    if not samples:
        raise PageError("the page has none of the metrics of vLLM, SGLang or llama-server")
    values = {}
    for reading, names in _NAMES.items():
        if series := next(filter(None, (samples[name.replace(":", "_")] for name in names)), None):
            values[reading] = _combine(reading, series)
    # An external cache is asked only for what the local one missed, so its hits add to them and its queries do not.
    if external := values.pop("external_hit_tokens", None):
        values["prefix_hit_tokens"] = values.get("prefix_hit_tokens", 0) + external
    return ServerReading(**values)


def _combine(reading: str, series: list[Sample]) -> float:
    """Add up a metric over the server's replicas and models, or average it if it is a share."""
    if reading in ("running", "waiting"):
        # With priority scheduling, SGLang gives the total under an empty priority, beside each priority's part.
        series = [sample for sample in series if not sample.labels.get("priority")] or series
    replicas = defaultdict(list)
    for sample in series:
        replica = frozenset(label for label in sample.labels.items() if label[0] not in _RANK_LABELS)
        replicas[replica].append(float(sample.value))
    values = [max(ranks) for ranks in replicas.values()]
    return fmean(values) if reading == "kv_cache_share" else sum(values)

"""What a running vLLM says of its KV cache, on its Prometheus page."""

from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from tokenpace.http.client import Client


@dataclass(frozen=True)
class CacheState:
    tokens: int | None  # that it has room for, if this vLLM tells
    preemptions: int  # how often a running request has lost its place, since the server started


async def cache_state(client: Client) -> CacheState:
    """Ask the server for the state of its cache."""
    async with client.session() as session, session.get(client.url("/metrics")) as response:
        page = await response.text() if response.ok else ""
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    sizes = [sample.labels.get("kv_cache_size_tokens", "") for sample in samples]
    return CacheState(
        next((int(size) for size in sizes if size.isdecimal()), None),
        int(sum(sample.value for sample in samples if sample.name == "vllm:num_preemptions_total")),
    )

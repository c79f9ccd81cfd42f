"""Split a measured peak of memory into its parts, and estimate the peak of a model that has not run."""

from tokenpace.metrics.formulas import completed
from tokenpace.records import Loaded, ModelOutline, ModelShape, SequenceMemory, Trial
from tokenpace.summary.schema import Memory

_UNSPLIT_KINDS = ("host_rss", "reserved_rss", "reserved_gpu")
_LOGIT_COPIES = 3  # each in float32


def split(loaded: Loaded, trial: Trial | None, peak: float | None) -> Memory:
    """Split a trial's peak memory into weights, cache and the rest.

    The parts are null where the peak does not hold them all, as when weights are on a GPU, or mapped and never read.
    They are null too where it holds a cache that was set aside, and that the work need not have filled.
    """
    unknown = Memory(weights_bytes=None, kv_cache_bytes=None, other_bytes=None)
    weights, shape = loaded.weights_bytes, loaded.shape
    if not (trial and peak and weights and isinstance(shape, ModelShape)) or loaded.memory_kind in _UNSPLIT_KINDS:
        return unknown
    lengths = sorted(t.prompt_tokens + t.generated_tokens - 1 + (t.wasted_slots or 0) for t in completed(trial))
    cache = round(sum(shape.kv_cache_bytes(length) for length in lengths[-(trial.case.batch_size or 1) :]))
    rest = round(peak) - weights - cache
    return Memory(weights_bytes=weights, kv_cache_bytes=cache, other_bytes=rest) if rest >= 0 else unknown


def expected(outline: ModelOutline, sequence: SequenceMemory, prompt: int, generation: int, batch: int) -> Memory:
    """Estimate the peak with transformers' default settings. It comes at the end of prefill or of decoding."""
    working = prompt * (sequence.working_bytes + sequence.score_bytes * prompt)
    # A sliding layer's cache is a view of the whole prompt's until the first step of decoding.
    after_prefill = sequence.state_bytes + sequence.token_bytes * prompt + working
    cache = sequence.cache_bytes(prompt + generation - 1)
    logits = _LOGIT_COPIES * 4 * sequence.vocabulary
    # Each step of decoding copies one layer's cache at a time.
    copied = (cache - sequence.state_bytes) / max(1, len(sequence.layers))
    other = outline.process_bytes + batch * (max(after_prefill - cache, copied) + logits)
    return Memory(weights_bytes=outline.weights_bytes, kv_cache_bytes=round(batch * cache), other_bytes=round(other))

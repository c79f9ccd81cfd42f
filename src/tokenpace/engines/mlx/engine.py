"""The MLX engine: puts the parts together, and reports what is really in effect."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.metadata import version
from time import perf_counter
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import QuantizedKVCache, make_prompt_cache

from tokenpace.engines import Progress
from tokenpace.engines.context import context_tokens
from tokenpace.engines.mlx import generation, loading, quantization, sharding
from tokenpace.engines.mlx.shape import model_shape
from tokenpace.engines.mlx.speculation import Draft
from tokenpace.engines.model_files import refusals
from tokenpace.engines.notices import Notices
from tokenpace.engines.setup import CHANGED_WEIGHTS, Setup
from tokenpace.engines.speculation import warn_of_idle_length
from tokenpace.engines.stopwatch import Stopwatch
from tokenpace.engines.text import Text
from tokenpace.engines.tokens import id_set
from tokenpace.errors import InputError, MeasureError, one_line
from tokenpace.meters import Meter
from tokenpace.meters.memory import AllocatorPeak
from tokenpace.records import SHARDED, Conversation, Job, Loaded, Pausing, Prompt, Settings, Trace

_STEP_TOKENS = 2048
_KV_BITS = {"quantized": 8, "int8": 8, "int4": 4}
_KV_GROUP = 64


def generating_model(model: Any, source: str) -> Any:
    """Return a model that the user's code has made, if mlx-lm can generate with it."""
    if not (isinstance(model, nn.Module) and hasattr(model, "layers") and hasattr(model, "args")):
        raise InputError(f"{source} is a {type(model).__name__}, and not one of mlx-lm's models")
    return model


class MlxEngine:
    """Loads a model with mlx-lm, and runs jobs through its generation loops."""

    def __init__(self, settings: Settings, progress: Progress) -> None:
        self._settings = settings
        self.notices = Notices(settings)
        self.options: dict[str, Any] = {"prefill_step_size": settings.get("prefill_step_size", _STEP_TOKENS)}
        self._kv_bits = _KV_BITS.get(settings.get("kv_cache", ""))
        self._group: Any = None
        self._draft = Draft(settings, progress) if "draft_model" in settings else None
        warn_of_idle_length(settings, self.notices)
        with refusals(settings["model"]):
            self._load(settings, progress)

    def _load(self, settings: Settings, progress: Progress) -> None:
        setup = Setup(settings["setup"]) if "setup" in settings else None
        if "place" in settings:
            skeleton, config = loading.skeleton(loading.download_config(settings, progress), settings)
            sharding.check(settings, config, skeleton)
            self._group = sharding.join(settings["place"])
        self.text = Text(settings, self.notices)
        folder = loading.download_model(settings, progress)

        progress("loading the weights")
        started = perf_counter()
        self.model, config = loading.build(folder, settings)
        if settings.get("quantize_activations") is False:  # A checkpoint's config can switch it on.
            quantization.unquantize_activations(self.model)
        if self._group:
            sharding.shard(self.model, self._group, settings.get("pipeline", False))
        if settings.get("quantize_activations"):
            quantization.quantize_activations(self.model)
        if self._draft:
            self._draft.load(self.model)
        mx.eval(self.model.parameters())
        load_s = perf_counter() - started

        weights_bytes = loading.weights_bytes(self.model)
        if setup:
            progress(f"running {setup.name}")
            self.model = generating_model(setup.apply(self.model), f"what {setup.name} returned")
            self.model.eval()
            mx.eval(self.model.parameters())
        self._finish(config)
        libraries = self.loaded.libraries | (setup.version if setup else {})
        shape = self.loaded.shape if self.loaded.weights_bytes == weights_bytes else CHANGED_WEIGHTS
        self.loaded: Loaded = replace(self.loaded, load_s=load_s, libraries=libraries, shape=shape)

    def _finish(self, config: dict[str, Any]) -> None:
        """Get ready to run the model that is in place, and describe it."""
        if self._kv_bits:
            self._quantize_the_cache(self._kv_bits)
        sizes = config.get("text_config", {}) | config
        self.eos = id_set(sizes.get("eos_token_id")) or self.text.eos
        special = self.eos.union(*(id_set(sizes.get(f"{name}_token_id")) for name in ("bos", "pad")))
        self.alphabet = self.text.vocabulary(sizes["vocab_size"], special)
        self.loaded = self._draft.describe(self._describe(sizes)) if self._draft else self._describe(sizes)

    def _quantize_the_cache(self, bits: int) -> None:
        """Switch on the quantized cache, and run one step to check it.

        mlx-lm silently skips caches that it cannot quantize.
        """
        self.options |= {"kv_bits": bits, "kv_group_size": _KV_GROUP, "quantized_kv_start": 0}
        caches = make_prompt_cache(self.model)
        try:
            list(generate_step(mx.array([0, 0]), self.model, max_tokens=1, prompt_cache=caches, **self.options))
        except (ValueError, NotImplementedError) as error:
            raise InputError(f"this model's cache cannot be quantized: {one_line(error)}") from error
        if not any(isinstance(cache, QuantizedKVCache) for cache in caches):
            raise InputError("this model has no cache that mlx-lm can quantize")

    def _describe(self, config: dict[str, Any]) -> Loaded:
        """Describe the model as it really loaded."""
        model, dtype = self.model, loading.dtype_in_effect(self.model)
        is_on_gpu = mx.default_device().type == mx.gpu
        found: Settings = {
            "device": "gpu" if is_on_gpu else "cpu",
            "dtype": str(dtype).rpartition(".")[2],
            "quantization": quantization.in_effect(model),
            "quantize_activations": quantization.has_quantized_activations(model),
            "kv_cache": self._settings.get("kv_cache", "dynamic"),
            "prefill_step_size": self.options["prefill_step_size"],
        }
        self.notices.check_in_effect(found, "dtype", "quantization")
        if self._settings.get("quantize_activations") and not found["quantize_activations"]:
            self.notices.no_effect("quantize_activations", "needs", needed="linear layers in nvfp4 or mxfp8")
        # Each group of a quantized cache also has a scale and a bias.
        kv_element_bytes = self._kv_bits / 8 + 2 * dtype.size / _KV_GROUP if self._kv_bits else dtype.size
        loaded = Loaded(
            self._settings | found,
            {"mlx": mx.__version__, "mlx-lm": version("mlx-lm")},
            weights_bytes=loading.weights_bytes(model),
            context_tokens=context_tokens(config),
            memory_kind="mlx",
            vocabulary=self.text.digest,
        )
        if self._group:
            return replace(loaded, shape=SHARDED)
        gpu = "mps" if mx.metal.is_available() else "cuda:0"
        hardware = gpu if is_on_gpu else "cpu"
        arithmetic = None if found["quantize_activations"] else found["dtype"]
        shape = model_shape(model, config, kv_element_bytes)
        pausing: Pausing = "possible" if is_on_gpu else "fair"
        return replace(loaded, shape=shape, hardware=hardware, arithmetic=arithmetic, pausing=pausing)

    def encode(self, prompts: Sequence[str | Conversation], template_args: dict[str, Any]) -> list[Prompt]:
        return self.text.encode(prompts, template_args)

    def prepare(self, job: Job) -> None:
        if self._kv_bits and job.case.batch_size != 1:
            raise MeasureError("error", "mlx-lm quantizes the cache only at a batch size of 1")
        self.notices.check_step_size(job, _STEP_TOKENS)
        mx.synchronize()

    def meters(self) -> list[Meter]:
        return [AllocatorPeak(mx.reset_peak_memory, mx.get_peak_memory)]

    def run(self, job: Job, stopwatch: Stopwatch) -> Iterable[Trace]:
        if self._group:
            sharding.barrier(self._group)
        generate = generation.unbatched if job.case.batch_size == 1 else generation.batched
        if self._draft:
            generate = self._draft.run
        with generation.pausing(self.model, stopwatch):
            answers = generate(self.model, job, set() if job.ignore_eos else self.eos, self.options, stopwatch)
        pairs = zip(answers, job.requests, strict=True)
        return (answer.trace(request, self.eos, job.ignore_eos) for answer, request in pairs)

    def reset(self) -> None:
        mx.clear_cache()

"""The transformers engine: puts the parts together, and reports what is really in effect."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from time import perf_counter
from typing import Any

import torch
import transformers

from tokenpace.engines import Progress, hub, page_cache
from tokenpace.engines.notices import Notices
from tokenpace.engines.setup import CHANGED_WEIGHTS, Setup
from tokenpace.engines.stopwatch import Stopwatch
from tokenpace.engines.text import Text
from tokenpace.engines.tokens import id_set
from tokenpace.engines.transformers import adapter, devices, loading, options, quantization, sharding
from tokenpace.engines.transformers.compiling import compile_seconds
from tokenpace.engines.transformers.config import import_architecture, load_config
from tokenpace.engines.transformers.continuous import ContinuousBatches
from tokenpace.engines.transformers.own_model import generating_model
from tokenpace.engines.transformers.shape import main_dtype, model_shape, tensors_of
from tokenpace.engines.transformers.speculation import Speculation
from tokenpace.engines.transformers.static import StaticBatches
from tokenpace.meters import Meter
from tokenpace.meters.cpu import Growth, usable_cores
from tokenpace.records import (
    SHARDED,
    Case,
    Conversation,
    Job,
    Loaded,
    ModelShape,
    Pausing,
    Prompt,
    Request,
    Settings,
    Trace,
)

_EXPERTS = "load.experts_implementation"


class TransformersEngine:
    """Loads a model with transformers, and runs jobs on it in static or continuous batches."""

    def __init__(self, settings: Settings, progress: Progress) -> None:
        self._settings = settings
        self.notices = Notices(settings)
        self._speculation = Speculation(settings, self.notices)
        with hub.refusals(settings["model"]):
            self._load(settings, progress)

    def _load(self, settings: Settings, progress: Progress) -> None:
        if "threads" in settings:
            torch.set_num_threads(settings["threads"])
        elif "place" in settings and "OMP_NUM_THREADS" not in os.environ:
            # The ranks on one host divide its cores among them.
            torch.set_num_threads(max(1, torch.get_num_threads() // settings["place"].local_size))
        generate = options.generate_options(settings)
        loading.check_options(settings)
        setup = Setup(settings["setup"]) if "setup" in settings else None
        adapter_folder = adapter.download(settings, progress) if "adapter" in settings else None
        local = hub.localized(settings)
        config, load_options = load_config(local)
        device = loading.place(local, config)
        stored = quantization.checkpoint_method(config)
        quantize = quantization.config_for(settings, stored, device)
        if "place" in settings:
            sharding.join(settings["place"], device)
        self.text = Text(settings, self.notices)
        self._speculation.download(progress)
        if not settings.get("random_weights"):
            weights = [] if loading.picks_its_own_files(settings) else hub.download_weights(settings, progress)
            page_cache.warm(weights, progress)
            # Weights under unusual names are left for transformers to find by the model's id.
            local = hub.localized(settings) if weights else settings

        progress("loading the weights")
        import_architecture(config)
        started = perf_counter()
        self.model = loading.load_model(local, config, load_options, device, quantize)
        self._speculation.load(device)
        devices.synchronize(devices.holding(self.model))
        load_s = perf_counter() - started

        parameters = _count_parameters(self.model)
        if adapter_folder:
            self.model = adapter.attach(self.model, adapter_folder, settings).eval()
        if setup:
            progress(f"running {setup.name}")
            self._apply(setup)
        self.devices = devices.holding(self.model)
        torch.manual_seed(0)  # Ranks that sample must all pick the same token.
        self._finish(generate, stored, progress)
        libraries = self.loaded.libraries | (setup.version if setup else {})
        shape = self.loaded.shape if _count_parameters(self.model) == parameters else CHANGED_WEIGHTS
        self.loaded: Loaded = replace(self.loaded, load_s=load_s, libraries=libraries, shape=shape)

    def _apply(self, setup: Setup) -> None:
        given, before = self.model, self.model.generation_config.to_diff_dict()
        self.model = generating_model(setup.apply(given), f"what {setup.name} returned").eval()
        after = self.model.generation_config.to_diff_dict() if self.model is given else before
        if changed := [key for key in after if after[key] != before.get(key) and key != "eos_token_id"]:
            self.notices.add("no_effect.generation_config", setup=setup.name, names=changed)

    def _finish(self, generate: dict[str, Any], stored: str | None, progress: Progress) -> None:
        """Get ready to run the model that is in place, and describe it. `stored` is its checkpoint's quantization."""
        model, sizes = self.model, self.model.config.get_text_config()
        self.batches = self._batcher(generate)
        memory_kind, self._meters = self._memory_meter()
        special = self.eos.union(*(id_set(getattr(sizes, f"{name}_token_id", None)) for name in ("bos", "pad")))
        self.alphabet = self.text.vocabulary(sizes.vocab_size, special)
        found = self._in_effect(stored)
        self.loaded = Loaded(
            found,
            self._libraries(),
            weights_bytes=quantization.weights_bytes(model),
            context_tokens=getattr(sizes, "max_position_embeddings", None),
            memory_kind=memory_kind,
            vocabulary=self.text.digest,
            shape=self._shape(found),
            hardware=str(self.devices[0]).replace("mps:0", "mps") if len(self.devices) == 1 else None,
            arithmetic=None if found.get("quantize_activations") else found["dtype"],
            pausing=self._pausing(found),
        )
        self.loaded = self._speculation.describe(self.loaded)

    def _memory_meter(self) -> tuple[str | None, list[Meter]]:
        kind, meter = devices.memory_meter(self.devices)
        return kind, [meter]

    def _batcher(self, generate: dict[str, Any]) -> StaticBatches | ContinuousBatches:
        """Build the object that runs jobs, with these options for `generate`."""
        model, settings = self.model, self._settings
        self.eos = id_set(model.generation_config.eos_token_id) or self.text.eos
        # The checkpoint's own config could switch on sampling or penalties.
        model.generation_config = transformers.GenerationConfig()
        if settings.get("batching") == "continuous":
            return ContinuousBatches(model, generate, self.eos, settings.get("prefill_step_size"))
        if settings.get("logits") == "all" and options.can_trim_logits(model):
            generate = generate | {"logits_to_keep": 0}
        if any(key == "kv_cache" or key.startswith("generate.") for key in settings):
            # Generate two tokens now, so that options which the model refuses are one input error and not a
            # failure of every case.
            trial = StaticBatches(model, generate | {"disable_compile": True, "compile_config": None}, set())
            job = Job(Case(2, 2, 1), [Request([0, 0], 2)])
            trial.prepare(job)
            trial.run(job, Stopwatch())
        return self._speculation.batches(model, generate, self.eos)

    def _shape(self, found: Settings) -> ModelShape | str:
        """Return the model's shape for the roofline, or the reason why it is unknown."""
        if "place" in self._settings:
            return SHARDED
        if found["kv_cache"] not in ("dynamic", "static", "paged") or found["quantization"] == "mxfp4":
            return f"what is read with kv_cache={found['kv_cache']} and quantization={found['quantization']} is unknown"
        return model_shape(self.model, tensors_of(self.model))

    def _in_effect(self, stored: str | None) -> Settings:
        """Return the settings as the loaded model really has them. `stored` is the checkpoint's quantization."""
        model, asked = self.model, self._settings
        keeps_last = options.can_trim_logits(model) and asked.get("logits") != "all"
        found: Settings = {
            "device": ",".join(map(str, self.devices)).replace("meta", "offloaded"),
            "dtype": str(main_dtype(model)).removeprefix("torch."),
            "threads": torch.get_num_threads(),
            "attention": model.config.get_text_config()._attn_implementation,
            "quantization": quantization.in_effect(model, asked.get("quantization"), stored),
            "kv_cache": options.kv_cache(asked),
            "batching": asked.get("batching", "static"),
            "logits": "last" if keeps_last else "all",
            "kernels": _has_kernels(model),
            "compile": asked.get("compile", False),
        }
        if asked.get("generate.use_cache") is False:
            found |= {"kv_cache": "none", "compile": False}
        elif not model._supports_default_dynamic_cache():
            found |= {"kv_cache": "the model's own", "compile": False}
        if asked.get("quantize_activations"):
            found["quantize_activations"] = found["quantization"] == "int8"
        if experts := _experts_implementation(model):
            found[_EXPERTS] = experts
        if asked.get("generate.do_sample"):
            found["generate.top_k"] = asked.get("generate.top_k", options.TOP_K)
        # Some containers set TORCH_ALLOW_TF32_CUBLAS_OVERRIDE, which rounds the inputs of float32 products.
        if found["dtype"] == "float32" and "cuda" in found["device"] and torch.backends.cuda.matmul.allow_tf32:
            found["tf32"] = True
        self._warn_of_unmet_settings(found)
        return asked | found

    def _warn_of_unmet_settings(self, found: Settings) -> None:
        asked = self._settings
        self.notices.check_in_effect(found, "dtype", "threads", "attention", "quantization", "logits", "kv_cache")
        if asked.get("merge_adapter") and "adapter" not in asked:
            self.notices.no_effect("merge_adapter", "needs", needed="an adapter")
        if _EXPERTS in asked and _EXPERTS not in found:
            self.notices.no_effect(_EXPERTS, "no_experts")
        for key, cache in (("generate.cache_config", "quantized"), ("generate.max_cache_len", "static")):
            if key in asked and found["kv_cache"] != cache:
                self.notices.no_effect(key, "needs", needed=f"kv_cache={cache}")
        if found["batching"] == "continuous" and found["device"].startswith("mps") and torch.__version__ < "2.14":
            self.notices.add("slow_path.continuous_on_mps")
        if asked.get("kernels") and not found["kernels"]:
            cause = "no_kernels" if self.model.use_kernels else "kernels_forbidden"
            self.notices.no_effect("kernels", cause, device=found["device"])
        if found["quantization"] == quantization.DEQUANTIZE and "quantization" not in asked:
            self.notices.add("no_effect.dequantized")
        for key in (f"generate.{name}" for name in options.SAMPLING):
            if key in asked and not asked.get("generate.do_sample"):
                self.notices.no_effect(key, "greedy")

    def _pausing(self, found: Settings) -> Pausing | None:
        """Whether a trial can pause. It cannot over several ranks, or in continuous batching's own thread."""
        if "place" in self._settings or found["batching"] == "continuous":
            return None
        # Pinning would crowd the surplus threads together, and so slow a variant that has more of them than cores.
        return "fair" if found["device"] == "cpu" and found["threads"] <= len(usable_cores()) else "possible"

    def _libraries(self) -> dict[str, str]:
        libraries = {"torch": str(torch.__version__), "transformers": transformers.__version__}
        if any(device.type == "cuda" for device in self.devices):
            libraries["cuda"] = str(torch.version.cuda or torch.version.hip)
        if self._settings.get("kernels"):
            libraries["kernels"] = version("kernels")
        if self._settings.get("quantization") in ("int8", "int4"):
            libraries["torchao"] = version("torchao")
        if "adapter" in self._settings:
            libraries["peft"] = version("peft")
        return libraries

    def encode(self, prompts: Sequence[str | Conversation], template_args: dict[str, Any]) -> list[Prompt]:
        return self.text.encode(prompts, template_args)

    def prepare(self, job: Job) -> None:
        self.batches.prepare(job)
        if isinstance(self.batches, StaticBatches):
            self.notices.check_step_size(job)

    def meters(self) -> list[Meter]:
        return [*self._meters, Growth("compile_s", compile_seconds)]

    def run(self, job: Job, stopwatch: Stopwatch) -> Iterable[Trace]:
        if "place" in self._settings:
            torch.distributed.barrier()
        stopwatch.pause_with(self._synchronized)
        traces = self.batches.run(job, stopwatch)
        if self._settings.get("compile") and not compile_seconds():
            self.notices.no_effect("compile", "nothing_compiled")
        return traces

    @contextmanager
    def _synchronized(self) -> Iterator[None]:
        """Let a GPU finish what is queued, which it would otherwise do during a pause."""
        devices.synchronize(self.devices)
        yield

    def reset(self) -> None:
        self.batches.reset()
        if "setup" in self._settings and compile_seconds():
            torch.compiler.reset()  # Otherwise a later case would get slower code, made for any shape.
        devices.empty_caches(self.devices)


def _count_parameters(model: Any) -> int:
    return sum(weight.numel() for weight in model.parameters())


def _has_kernels(model: Any) -> bool:
    """Tell whether any layer was replaced by a Hub kernel. `use_kernels` alone says only that it was tried."""
    if not model.use_kernels:
        return False

    from kernels import get_kernelized_layers

    replaced = get_kernelized_layers(model)
    return bool(replaced.layers or replaced.funcs)


def _experts_implementation(model: Any) -> str | None:
    """Return how the model's experts are computed, or None if it has none or transformers offers no choice."""
    if not hasattr(model, "_can_set_experts_implementation") or not model._can_set_experts_implementation():
        return None
    return str(model.config.get_text_config()._experts_implementation)

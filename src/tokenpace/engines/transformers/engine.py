"""The transformers engine: puts the parts together, and reports what is really in effect."""

import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from time import perf_counter
from typing import Any

import torch
import transformers

from tokenpace.engines import Outcome, Progress, hub
from tokenpace.engines.notices import Notices
from tokenpace.engines.text import Text
from tokenpace.engines.tokens import id_set
from tokenpace.engines.transformers import devices, loading, options, quantization, sharding
from tokenpace.engines.transformers.config import import_architecture, load_config
from tokenpace.engines.transformers.continuous import ContinuousBatches
from tokenpace.engines.transformers.shape import model_shape, tensors_of
from tokenpace.engines.transformers.static import StaticBatches
from tokenpace.records import SHARDED, Case, Conversation, Job, Loaded, ModelShape, Notice, Prompt, Request, Settings


class TransformersEngine:
    def __init__(self, settings: Settings, progress: Progress) -> None:
        self._settings = settings
        self._notices = Notices(settings)
        with hub.refusals(settings["model"]):
            self._load(settings, progress)

    def _load(self, settings: Settings, progress: Progress) -> None:
        if "threads" in settings:
            torch.set_num_threads(settings["threads"])
        elif "place" in settings and "OMP_NUM_THREADS" not in os.environ:  # or ranks would fight over the cores
            torch.set_num_threads(max(1, torch.get_num_threads() // settings["place"].local_size))
        generate = options.generate_options(settings)
        config, load_options = load_config(settings)
        device = loading.place(settings, config)
        stored = quantization.checkpoint_method(config)
        quantize = quantization.config_for(settings, stored, device)
        if "place" in settings:
            sharding.join(settings["place"], device)
        self._text = Text(settings, self._notices)
        if not settings.get("random_weights"):
            hub.download_weights(settings, progress)

        progress("loading the weights")
        import_architecture(config)
        started = perf_counter()
        self._model = model = loading.load_model(settings, config, load_options, device, quantize)
        self._devices = devices.holding(model)
        devices.synchronize(self._devices)
        load_s = perf_counter() - started

        torch.manual_seed(0)  # so that ranks which sample all pick the same token
        self._batches = self._batcher(generate)
        memory_kind, self.memory = devices.memory_probe(self._devices)
        sizes = config.get_text_config()
        special = self._eos.union(*(id_set(getattr(sizes, f"{name}_token_id", None)) for name in ("bos", "pad")))
        self.alphabet = self._text.vocabulary(model.config.get_text_config().vocab_size, special)
        found = self._in_effect(stored)
        self.loaded = Loaded(
            found,
            self._libraries(),
            load_s,
            quantization.weights_bytes(model),
            getattr(sizes, "max_position_embeddings", None),
            memory_kind,
            vocabulary=self._text.digest,
            shape=self._shape(found),
            hardware=str(self._devices[0]).replace("mps:0", "mps") if len(self._devices) == 1 else None,
            arithmetic=None if settings.get("quantize_activations") else found["dtype"],
        )

    def _batcher(self, generate: dict[str, Any]) -> StaticBatches | ContinuousBatches:
        model, settings = self._model, self._settings
        self._eos = id_set(model.generation_config.eos_token_id) or self._text.eos
        # The checkpoint's own config could switch on sampling or penalties.
        model.generation_config = transformers.GenerationConfig()
        if settings.get("batching") == "continuous":
            return ContinuousBatches(model, generate, self._eos, settings.get("prefill_step_size"))
        if settings.get("logits") == "all" and options.can_trim_logits(model):
            generate = generate | {"logits_to_keep": 0}
        if any(key == "kv_cache" or key.startswith("generate.") for key in settings):
            # So that options which this model refuses are an input error, not a failure of every case.
            trial = StaticBatches(model, generate | {"disable_compile": True, "compile_config": None}, set())
            job = Job(Case(2, 2, 1), [Request([0, 0], 2)])
            trial.prepare(job)
            trial.run(job, lambda _: None)
        return StaticBatches(model, generate, self._eos)

    def _shape(self, found: Settings) -> ModelShape | str:
        if "place" in self._settings:
            return SHARDED
        if found["kv_cache"] not in ("dynamic", "static", "paged") or found["quantization"] == "mxfp4":
            return f"what is read with kv_cache={found['kv_cache']} and quantization={found['quantization']} is unknown"
        return model_shape(self._model, tensors_of(self._model))

    def _in_effect(self, stored: str | None) -> Settings:
        model, asked = self._model, self._settings
        keeps_last = options.can_trim_logits(model) and asked.get("logits") != "all"
        found: Settings = {
            "device": ",".join(map(str, self._devices)).replace("meta", "offloaded"),
            "dtype": str(model.dtype).removeprefix("torch."),
            "threads": torch.get_num_threads(),
            "attention": model.config._attn_implementation,
            "quantization": quantization.in_effect(model, asked.get("quantization"), stored),
            "kv_cache": options.kv_cache(asked),
            "batching": asked.get("batching", "static"),
            "logits": "last" if keeps_last else "all",
            "kernels": bool(asked.get("kernels")) and _has_kernels(model),
            "compile": asked.get("compile", False),
        }
        if asked.get("generate.use_cache") is False or not model._supports_default_dynamic_cache():
            found |= {"kv_cache": "none" if "generate.use_cache" in asked else "the model's own", "compile": False}
        self._notices.check_in_effect(found, "dtype", "threads", "attention", "quantization", "logits", "kv_cache")
        if found["batching"] == "continuous" and found["device"].startswith("mps") and torch.__version__ < "2.14":
            self._notices.add("slow_path", "On MPS, continuous batching is slow with a torch older than 2.14.")
        if asked.get("kernels") and not found["kernels"]:
            self._notices.no_effect("kernels", f"no layer of this model has a Hub kernel for {found['device']}")
        if found["quantization"] == quantization.DEQUANTIZE and "quantization" not in asked:
            message = "The MXFP4 weights were dequantized, since Triton or its kernels are missing here."
            self._notices.add("no_effect", message)
        for key in (f"generate.{name}" for name in options.SAMPLING):
            if key in asked and not asked.get("generate.do_sample"):
                self._notices.no_effect(key, "decoding is greedy without generate.do_sample=true")
        return asked | found

    def _libraries(self) -> dict[str, str]:
        libraries = {"torch": str(torch.__version__), "transformers": transformers.__version__}
        if any(device.type == "cuda" for device in self._devices):
            libraries["cuda"] = str(torch.version.cuda or torch.version.hip)
        if self._settings.get("kernels"):
            libraries["kernels"] = version("kernels")
        if self._settings.get("quantization") in ("int8", "int4"):
            libraries["torchao"] = version("torchao")
        return libraries

    def take_notices(self) -> list[Notice]:
        return self._notices.take()

    def encode(self, prompts: Sequence[str | Conversation], template_args: dict[str, Any]) -> list[Prompt]:
        return self._text.encode(prompts, template_args)

    def prepare(self, job: Job) -> None:
        self._batches.prepare(job)
        if isinstance(self._batches, StaticBatches):
            self._notices.check_step_size(job)

    def run(self, job: Job, progress: Progress) -> Outcome:
        if "place" in self._settings:
            torch.distributed.barrier()
        before = _compile_seconds()
        traces = self._batches.run(job, progress)
        after = _compile_seconds()
        if self._settings.get("compile") and not after:
            self._notices.no_effect(
                "compile", "transformers compiled nothing (it compiles decoding, where the model allows)"
            )
        return Outcome(traces, after - before)

    def reset(self) -> None:
        self._batches.reset()
        devices.empty_caches(self._devices)


def _has_kernels(model: Any) -> bool:
    from kernels import get_kernelized_layers

    replaced = get_kernelized_layers(model)
    return bool(replaced.layers or replaced.funcs)


def _compile_seconds() -> float:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return float(dynamo.calculate_time_spent().get("total_wall_time", 0.0)) if dynamo else 0.0

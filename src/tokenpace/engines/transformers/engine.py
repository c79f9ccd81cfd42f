"""The transformers engine: puts the parts together, and reports what is really in effect."""

import sys
from collections.abc import Sequence
from importlib.metadata import version
from time import perf_counter
from typing import Any

import torch
import transformers

from tokenpace.engines import Outcome, Progress, hub
from tokenpace.engines.transformers import devices, loading, options, quantization, text
from tokenpace.engines.transformers.continuous import ContinuousBatches
from tokenpace.engines.transformers.static import StaticBatches
from tokenpace.errors import InputError
from tokenpace.prompts.synthetic import Alphabet, Vocabulary
from tokenpace.records import Case, Conversation, Job, Loaded, Notice, Prompt, Request, Settings


class TransformersEngine:
    def __init__(self, settings: Settings, progress: Progress) -> None:
        self._settings = settings
        self._notices: list[Notice] = []
        with hub.refusals(settings["model"]):
            self._load(settings, progress)

    def _load(self, settings: Settings, progress: Progress) -> None:
        if "threads" in settings:
            torch.set_num_threads(settings["threads"])
        generate = options.generate_options(settings)
        config, load_options = loading.load_config(settings)
        device = loading.place(settings, config)
        stored = quantization.checkpoint_method(config)
        quantize = quantization.config_for(settings, stored, device)
        self._tokenizer = text.load_tokenizer(settings)
        if not settings.get("random_weights"):
            hub.download_weights(settings["model"], settings.get("revision"), settings.get("load.token"), progress)

        progress("loading the weights")
        loading.import_architecture(config)
        started = perf_counter()
        self._model = model = loading.load_model(settings, config, load_options, device, quantize)
        self._devices = devices.holding(model)
        devices.synchronize(self._devices)
        load_s = perf_counter() - started

        self._batches = self._batcher(generate)
        memory_kind, self.memory = devices.memory_probe(self._devices)
        self.alphabet = self._vocabulary()
        self.loaded = Loaded(
            self._in_effect(stored),
            self._libraries(),
            load_s,
            quantization.weights_bytes(model),
            getattr(config.get_text_config(), "max_position_embeddings", None),
            memory_kind,
        )

    def _batcher(self, generate: dict[str, Any]) -> StaticBatches | ContinuousBatches:
        model, settings = self._model, self._settings
        self._eos = _ids(model.generation_config.eos_token_id) or _ids(getattr(self._tokenizer, "eos_token_id", None))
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

    def _vocabulary(self) -> Alphabet:
        config = self._model.config.get_text_config()
        special = self._eos.union(*(_ids(getattr(config, f"{name}_token_id", None)) for name in ("bos", "pad")))
        if self._tokenizer is None:
            return Vocabulary(config.vocab_size, frozenset(special))
        size = min(config.vocab_size, len(self._tokenizer))  # embeddings are often padded past the vocabulary
        return Vocabulary(size, frozenset(special | text.special_ids(self._tokenizer)))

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
        for key in ("dtype", "threads", "attention", "quantization", "logits", "kv_cache"):
            if asked.get(key, "auto") not in ("auto", found[key]):
                self._no_effect(key, f"{key} is {found[key]}")
        if asked.get("kernels") and not found["kernels"]:
            self._no_effect("kernels", f"no layer of this model has a Hub kernel for {found['device']}")
        if found["quantization"] == quantization.DEQUANTIZE and "quantization" not in asked:
            message = "The MXFP4 weights were dequantized, since Triton or its kernels are missing here."
            self._notices.append(Notice("no_effect", message))
        for key in (f"generate.{name}" for name in options.SAMPLING):
            if key in asked and not asked.get("generate.do_sample"):
                self._no_effect(key, "decoding is greedy without generate.do_sample=true")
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

    def _no_effect(self, key: str, reason: str) -> None:
        value = self._settings[key]
        shown = str(value).lower() if isinstance(value, bool) else value
        self._notices.append(Notice("no_effect", f"{key}={shown} changed nothing: {reason}."))

    def take_notices(self) -> list[Notice]:
        notices, self._notices = self._notices, []
        return notices

    def encode(self, prompts: Sequence[str | Conversation], template_args: dict[str, Any]) -> list[Prompt]:
        encoded = text.encode(self._tokenizer, prompts, template_args)
        rows = self._model.config.get_text_config().vocab_size
        if any(max(ids, default=0) >= rows for ids in encoded):
            raise InputError(f"the tokenizer gives ids past the model's vocabulary of {rows:,}: is it the right one?")
        for name in text.unused_template_args(self._tokenizer, template_args):
            self._notices.append(Notice("no_effect", f"The chat template makes no use of {name}."))
        return list(encoded)

    def prepare(self, job: Job) -> None:
        self._batches.prepare(job)
        step = self._settings.get("prefill_step_size")
        if step and isinstance(self._batches, StaticBatches) and step >= (job.case.prompt_tokens or step + 1):
            self._no_effect("prefill_step_size", f"a prompt of {job.case.prompt_tokens:,} fits in one step")

    def run(self, job: Job, progress: Progress) -> Outcome:
        before = _compile_seconds()
        traces = self._batches.run(job, progress)
        after = _compile_seconds()
        if self._settings.get("compile") and not after:
            self._no_effect("compile", "transformers compiled nothing (it compiles decoding, where the model allows)")
        return Outcome(traces, after - before)

    def reset(self) -> None:
        self._batches.reset()
        devices.empty_caches(self._devices)


def _ids(value: int | list[int] | None) -> set[int]:
    return set() if value is None else {value} if isinstance(value, int) else set(value)


def _has_kernels(model: Any) -> bool:
    from kernels import get_kernelized_layers

    replaced = get_kernelized_layers(model)
    return bool(replaced.layers or replaced.funcs)


def _compile_seconds() -> float:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return float(dynamo.calculate_time_spent().get("total_wall_time", 0.0)) if dynamo else 0.0

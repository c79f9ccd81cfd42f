"""The llama.cpp engine: a private llama-server, started anew whenever a case needs other sizes."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path
from time import perf_counter
from typing import Any

from tokenpace.engines import Progress, page_cache
from tokenpace.engines.launch import raise_file_limit
from tokenpace.engines.llama_cpp import SERVER, completion, files, speculation
from tokenpace.engines.llama_cpp.command import STEP_TOKENS, Command
from tokenpace.engines.llama_cpp.model import Model
from tokenpace.engines.notices import Notices
from tokenpace.engines.private_server import PrivateServerEngine
from tokenpace.engines.speculation import Drafting, drafting, warn_of_idle_length
from tokenpace.engines.tokens import added_start, with_one_start
from tokenpace.errors import InputError
from tokenpace.http.capture import Capture
from tokenpace.meters import Meter
from tokenpace.meters.cpu import Growth, cpu_capacity
from tokenpace.meters.memory import resident_memory
from tokenpace.prompts.synthetic import Alphabet
from tokenpace.prompts.templates import template_notices
from tokenpace.records import Conversation, Job, Loaded, Prompt, Settings, Trace

_CONTEXT_STEP = 256  # llama.cpp rounds a slot's context up to a multiple of this.
_RARE_CACHES = ("q5_1", "q5_0", "q4_1", "iq4_nl")


class LlamaCppEngine(PrivateServerEngine):
    """Runs jobs on a llama-server of its own, through the `/completion` endpoint."""

    program = SERVER

    def __init__(self, settings: Settings, progress: Progress) -> None:
        self._progress = progress
        self.notices = Notices(settings)
        self._command = command = Command(settings)
        self._files = files.find(settings, progress)
        self.model = model = Model(self._files)
        vocabulary, digest = model.vocabulary()
        self.alphabet: Alphabet = vocabulary
        warn_of_idle_length(settings, self.notices)
        asked = drafting(settings)
        draft = speculation.draft_files(settings, model, progress) if "draft_model" in settings else []
        self._drafting, draft_tokens = speculation.flags(asked, command, draft) if asked else ([], None)
        raise_file_limit()
        page_cache.warm([*self._files, *draft], progress)
        started = perf_counter()
        self._start((1, _CONTEXT_STEP))
        load_s = perf_counter() - started
        # For a recurrent state, the server's counts leave out or repeat the steps that it had to roll back.
        self._counts_drafts = self._speculates(asked) and not model.has_recurrent_state()
        self._fields = self._accepted_fields() | (completion.TIMED if self._counts_drafts else {})
        if command.kv_type in _RARE_CACHES and any(name.startswith("CUDA") for name in command.gpus):
            self.notices.add("slow_path.cuda_cache", kv_cache=command.kv_type)
        for name, reason in command.ignored_variables.items():
            self.notices.add("no_effect.variable", name=name, remedy=reason)
        self.loaded = self._describe(settings | (asked.in_effect(draft_tokens) if asked else {}), draft, digest, load_s)

    def _describe(self, settings: Settings, draft: list[Path], digest: str, load_s: float) -> Loaded:
        """Describe the model as the server really has it."""
        command, model = self._command, self.model
        found: Settings = {f"env.{name}": value for name, value in command.inherited_options.items()} | {
            "device": ",".join(command.gpus) or "cpu",
            "threads": command.threads,
            "quantization": model.quantization(),
            "kv_cache": command.kv_type,
            "prefill_step_size": command.step_tokens,
        }
        self.notices.check_in_effect(found, "prefill_step_size")
        weights = [model.weights_bytes, *([Model(draft).weights_bytes] if draft else [])]
        is_sized = all(weights) and not speculation.has_own_draft(command)
        return Loaded(
            settings | found,
            {"llama.cpp": str(self.ask("/props").get("build_info", "unknown"))},
            load_s,
            weights_bytes=sum(filter(None, weights)) if is_sized else None,
            context_tokens=model.context_tokens - 1,  # The server wants room for the last token too.
            memory_kind="host_rss" if command.gpus else "rss",
            vocabulary=digest,
            shape=model.shape(command.kv_type),
            hardware=command.hardware(),
            arithmetic="float" if model.quantization() in ("F32", "F16", "BF16") else None,
            pausing="possible" if command.gpus or command.threads > max(1, cpu_capacity()) else "fair",
        )

    def _start(self, sizes: tuple[int, int]) -> None:
        """Start a server. `sizes` is its number of slots, and the context of each."""
        self._sizes = sizes
        flags = [*self.model.context_flags(), *self._drafting]
        self._launch(self._command.words(self._files[0], *sizes, flags), self._command.variables())
        self._is_cold = True

    def _speculates(self, asked: Drafting | None) -> bool:
        """Ask the server whether it drafts. `server_args` can switch that on, and it starts even if it cannot."""
        slots = self.fetch("/slots")[1]
        is_on = bool(slots[0].get("speculative", asked) if isinstance(slots, list) else asked)
        if asked and not is_on:
            self._server.stop()
            raise InputError(f"llama-server cannot use {asked.key} with this model: --verbose shows its reason")
        return is_on

    def _accepted_fields(self) -> dict[str, Any]:
        """Return the request fields that this build accepts. Some builds refuse a custom parser."""
        for fields in (completion.GENERATING | completion.UNPARSED, completion.GENERATING):
            status, answer = self.fetch("/completion", fields | {"prompt": [0], "n_predict": 1, "stream": False})
            if status == 200:
                return fields
        raise InputError(f"llama-server generates nothing with this model: {answer}")

    def encode(self, prompts: Sequence[str | Conversation], template_args: dict[str, Any]) -> list[Prompt]:
        self.notices.check_template(self.model.template, template_args)
        self.notices.extend(template_notices(prompts, lambda chat: self._rendered(chat, template_args)))
        texts = [prompt if isinstance(prompt, str) else self._rendered(prompt, template_args) for prompt in prompts]
        start = added_start(self._tokens("a"), self._tokens("a", add_special=False))
        return [with_one_start(self._tokens(text), start) for text in texts]

    def _tokens(self, text: str, add_special: bool = True) -> list[int]:
        return list(self.ask("/tokenize", {"content": text, "add_special": add_special})["tokens"])

    def _rendered(self, conversation: Conversation, template_args: dict[str, Any]) -> str:
        if not (self.model.template or any("chat-template" in word for word in self._command.extra)):
            raise InputError(f"{self._files[0]} has no chat template, which conversations and --chat need")
        body = {"messages": conversation.messages, "chat_template_kwargs": template_args}
        tools = {"tools": conversation.tools} if conversation.tools else {}
        return str(self.ask("/apply-template", body | tools)["prompt"])

    def _sizes_for(self, job: Job) -> tuple[int, int]:
        """Return the number of slots that a job needs, and the context of each.

        They are the same for all of a case's jobs, so that the server which warms up is the one that is measured.
        """
        case, limit = job.case, self.model.context_tokens
        prompt = case.prompt_tokens or job.longest_prompt or limit
        needed = min(prompt + (case.generation_tokens or 0) + 1, limit)
        return case.batch_size or 1, ceil(needed / _CONTEXT_STEP) * _CONTEXT_STEP

    def prepare(self, job: Job) -> None:
        if self._sizes != (sizes := self._sizes_for(job)):
            self._server.stop()
            self._start(sizes)
        self._is_cold = False
        if job.case.batch_size == 1:
            self.notices.check_step_size(job, STEP_TOKENS)
        self._groups, fields = completion.groups(job), self._fields | {"ignore_eos": job.ignore_eos}
        self._prepare_posts(job, "/completion", [completion.as_post(group, fields) for group in self._groups])

    def meters(self) -> list[Meter]:
        return [resident_memory(self._server.process.pid), Growth("worker_cpu_s", self._server.cpu_seconds)]

    def _traces(self, job: Job, captures: Sequence[Capture]) -> list[Trace]:
        pairs = zip(captures, self._groups, strict=True)
        return [
            trace for capture, group in pairs for trace in completion.to_traces(capture, group, self._counts_drafts)
        ]

    def reset(self) -> None:
        # A used server's buffers stay resident, and would count towards the next case's peak.
        # No job needs these sizes, so the next one starts a new server.
        if not self._is_cold:
            self._sizes = (0, 0)

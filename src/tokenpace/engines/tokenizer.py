"""The engine of `tokenpace tokenize`: a model's tokenizer as transformers calls it, with no weights."""

import os
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from importlib import import_module
from importlib.metadata import version
from time import perf_counter
from typing import Any, Literal

from tokenpace.engines import Engine, Outcome, Progress
from tokenpace.engines.memory import resident_memory
from tokenpace.engines.notices import Notices
from tokenpace.errors import InputError
from tokenpace.prompts.lexicon import build_lexicon
from tokenpace.prompts.synthetic import Alphabet
from tokenpace.records import Conversation, Job, Loaded, Notice, Prompt, Settings, Trace, fingerprint

SETTINGS: dict[str, Any] = {
    "model": str,
    "tokenizer": str,
    "revision": str,
    "trust_remote_code": bool,
    "threads": int,
    "mode": Literal["sequential", "batch"],
}


def load(settings: Settings, progress: Progress) -> Engine:
    if "threads" in settings:  # the pool reads these once, when it starts
        os.environ["RAYON_NUM_THREADS"] = str(settings["threads"])
        os.environ["TOKENIZERS_PARALLELISM"] = str(settings["threads"] > 1).lower()
    return TokenizerEngine(settings)


def _threads() -> int | None:
    if os.environ.get("TOKENIZERS_PARALLELISM", "true").lower() in ("", "0", "false", "f", "no", "n", "off"):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(os.environ.get("RAYON_NUM_THREADS") or 0) or cores


class TokenizerEngine:
    def __init__(self, settings: Settings) -> None:
        from tokenpace.engines import text

        self._text = text
        folder = text.download_tokenizer(settings)
        if not folder:
            raise InputError(f"{settings['model']} holds no tokenizer")
        import_module("transformers.models.auto.tokenization_auto")  # Imports are not part of `load_s`.
        self._batched = settings.get("mode") == "batch"
        started = perf_counter()
        self._tokenizer = text.load_tokenizer(settings, folder)
        found = {"mode": settings.get("mode", "sequential"), "threads": _threads() if self._tokenizer.is_fast else 1}
        libraries = {name: version(name) for name in ("transformers", "tokenizers")}
        self.loaded = Loaded(settings | found, libraries, perf_counter() - started, memory_kind="rss")
        self.memory = resident_memory()
        self.alphabet: Alphabet = self._lexicon()
        self._notices = Notices(settings)
        if settings.get("threads", 1) > 1 and not (self._batched and self._tokenizer.is_fast):
            self._notices.add("no_effect", "threads changed nothing: only a fast tokenizer's mode=batch uses them.")

    def _lexicon(self) -> Alphabet:
        copy = deepcopy(self._tokenizer)  # or the measured one would have every word in its cache
        special = self._text.special_ids(copy)
        entries = copy.batch_decode([[token] for token in range(len(copy)) if token not in special])
        lexicon = build_lexicon(entries, lambda texts: [len(ids) for ids in copy(texts)["input_ids"]])
        return replace(lexicon, universal=True)

    def encode(self, prompts: Sequence[str | Conversation], template_args: dict[str, Any]) -> list[Prompt]:
        return list(prompts)

    def prepare(self, job: Job) -> None:
        prompts: list[Any] = [request.prompt for request in job.requests]
        self._adds_special = all(isinstance(one, str) for one in prompts)  # a template writes its own
        texts = [p if isinstance(p, str) else self._text.render(self._tokenizer, p, job.template_args) for p in prompts]
        size = (job.case.batch_size or 1) if self._batched else 1
        self._calls = [texts[start : start + size] for start in range(0, len(texts), size)]

    def run(self, job: Job, progress: Progress) -> Outcome:
        timed = []
        for texts in self._calls:
            sent = perf_counter()
            encoded = self._tokenizer(texts if self._batched else texts[0], add_special_tokens=self._adds_special)
            timed.append((sent, perf_counter(), texts, encoded))  # kept, as freeing it takes time too
        return Outcome(
            [
                Trace(sent, [done], len(ids), 0, fingerprint=fingerprint(text, [ids]), prompt_bytes=len(text.encode()))
                for sent, done, texts, encoded in timed
                for text, ids in zip(
                    texts, encoded["input_ids"] if self._batched else [encoded["input_ids"]], strict=True
                )
            ]
        )

    def reset(self) -> None:
        self._calls = []

    def take_notices(self) -> list[Notice]:
        return self._notices.take()

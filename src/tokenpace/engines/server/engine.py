"""The server engine: sets a client up for one server, and turns what it captures into traces."""

import os
import pickle
import shlex
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from importlib.metadata import version
from itertools import islice
from random import Random
from time import perf_counter
from typing import Any

import uvloop

from tokenpace.engines import Progress, family
from tokenpace.engines.launch import LaunchedServer
from tokenpace.engines.notices import Notices
from tokenpace.engines.outlet import Ending, Outlet
from tokenpace.engines.server import clients, template, vocabulary
from tokenpace.engines.server.api_key import with_api_key
from tokenpace.engines.server.sender import Sender, Target, set_process_up
from tokenpace.engines.server.served_model import context_tokens, identity, launched_files
from tokenpace.engines.stopwatch import Stopwatch
from tokenpace.errors import ChildDied, InputError
from tokenpace.http import dialect
from tokenpace.http.answers import Answer
from tokenpace.http.client import Client
from tokenpace.http.server_metrics import MetricsSampler, metrics_url
from tokenpace.http.urls import api_root
from tokenpace.meters import Meter
from tokenpace.prompts.chats import ServerLexicon
from tokenpace.prompts.synthetic import Alphabet
from tokenpace.records import Conversation, Job, Loaded, Pausing, Prompt, Settings, Trace
from tokenpace.redaction import Redactor

_RESERVED_FIELDS = ("messages", "prompt", "stream", "model", "max_tokens", "max_completion_tokens", "n")
_PROBE_TOKENS = (12, 29)
_TRACES_A_SAVE = 256
_NEEDS_CHAT = "conversations need endpoint=chat, where the server applies its template"


class ServerEngine:
    """Measures an OpenAI-compatible server, at a URL or launched here. It leads the clients of a sharded job."""

    def __init__(self, settings: Settings, progress: Progress) -> None:
        settings = dict(settings)
        access = settings.pop("client")
        for name in family(settings, "body.").keys() & _RESERVED_FIELDS:
            raise InputError(f"body.{name} cannot be set: tokenpace sets it, or counts on its default")
        self._own_template_args = settings.get(f"body.{template.FIELD}") or {}
        if not isinstance(self._own_template_args, dict):
            raise InputError(f"body.{template.FIELD} must be a JSON object")
        self._checked_template_args: dict[str, Any] = {}
        self._file_limit = set_process_up()
        started = perf_counter()
        self._server = _launched(settings, progress)
        load_s = perf_counter() - started if self._server else None
        root = self._server.root if self._server else api_root(settings["url"])
        headers = with_api_key(access["headers"], access["api_key_env"], root)
        self._client = Client(root, headers, access["timeout"])
        self._redactor = Redactor(settings, headers.values())
        self._metrics_url = metrics_url(root, page) if (page := access.get("server_metrics")) else None

        model = settings.get("model") or dialect.served_model(self._client)
        self._count = vocabulary.find_counter(settings.get("tokenizer"), model)
        chat = settings.get("endpoint", "chat") == "chat"
        self.notices = Notices(settings)
        if access.get("conversations") and not chat:
            raise InputError(_NEEDS_CHAT)
        answer = self._probe(dialect.Dialect(model, chat, family(settings, "body.")))
        if access.get("system_prompts") and chat:
            self._probe_system_prompt()
        self.alphabet: Alphabet = self._lexicon
        if "context" in settings and not access.get("trace"):
            self.notices.no_effect("context", "needs", needed="--trace")
        context = settings.get("context") or (context_tokens(self._client, model) if access.get("trace") else None)
        found = {"model": model, "endpoint": "chat" if chat else "completions"}
        # A server may work on a GPU or wait on timers, and neither stops with its process.
        pausing: Pausing | None = "possible" if self._server else None
        self.loaded = Loaded(settings | found, {"aiohttp": version("aiohttp")}, load_s, None, context, pausing=pausing)
        if answer:  # A server that is refusing requests would seem to have changed its model.
            facts = identity(self._client, model, answer.model)
            told = {name: self._redactor.text(fact) for name, fact in facts.items()}
            self.loaded = replace(self.loaded, model_digests=told | launched_files(settings.get("launch", "")))

    def _probe(self, wanted: dialect.Dialect) -> Answer | None:
        """Find the dialect that the server accepts and how many tokens it adds to a prompt, and return an answer."""
        lexicon = self._count.lexicon() if self._count else vocabulary.GUESS
        short, long = (lexicon.draw(Random(), tokens) for tokens in _PROBE_TOKENS)
        self._dialect, first = dialect.negotiate(self._client, wanted, short)
        second = None
        if first:
            self._dialect, second = dialect.try_running_counts(self._client, self._dialect, long)
        if self._server:
            self._server.check(patience=0 if second else 1)
        # The tokens that the template adds are believed only if prompts of two lengths agree on them.
        counted = [answer.prompt_tokens if answer else None for answer in (first, second)]
        added = {(tokens or 0) - sent for tokens, sent in zip(counted, _PROBE_TOKENS, strict=True)}
        self._is_exact = bool(self._count) and len(added) == 1
        overhead = max(0, *added) if len(added) == 1 else 0
        # Failing that, what the second probe found in the cache can only be the template's opening.
        self._template_tokens = overhead if len(added) == 1 else second.cached_tokens if second else None
        self._lexicon = ServerLexicon(
            lexicon.openers, lexicon.least + overhead, lexicon.words, lenient=True, added=overhead
        )
        return first

    def _probe_system_prompt(self) -> None:
        """Find how many tokens the template adds with a system prompt, which often replaces one of its own."""
        texts = (self._lexicon.bare.draw(Random(), tokens) for tokens in _PROBE_TOKENS)
        messages = [{"role": role, "content": text} for role, text in zip(("system", "user"), texts, strict=True)]
        if answer := dialect.ask(self._client, self._dialect, Conversation(messages))[1]:
            added = (answer.prompt_tokens or 0) - sum(_PROBE_TOKENS) if self._is_exact else self._lexicon.added
            if added >= 0:  # Fewer means that the template left the system prompt out.
                self._lexicon = replace(self._lexicon, added_with_system=added)

    def encode(self, prompts: Sequence[str | Conversation], template_args: dict[str, Any]) -> list[Prompt]:
        if not self._dialect.chat and not all(isinstance(prompt, str) for prompt in prompts):
            raise InputError(_NEEDS_CHAT)
        has_tools = any(isinstance(prompt, Conversation) and prompt.tools for prompt in prompts)
        if has_tools and template.ignores_tools(self._client, self._dialect):
            self.notices.add("no_effect.server_tools")
        return list(prompts)

    def prepare(self, job: Job) -> None:
        self._use_template_args(job.template_args)
        for name in self._dialect.refused:
            if name != "ignore_eos" or job.ignore_eos:
                self.notices.add(f"field_refused.{name}")
        if (job.case.prompt_tokens or job.case.speed) and not self._is_exact:
            self.notices.add("estimated_tokens.unconfirmed" if self._count else "estimated_tokens.no_tokenizer")
        lexicon = self._lexicon
        shortest = lexicon.bare.least + (lexicon.added_with_system or lexicon.added)
        if (job.case.min_prompt_tokens or job.case.prompt_tokens or shortest) < shortest:
            self.notices.add("longer_prompt", shortest=shortest)
        self._sender = None if job.shard else Sender(job, self._target(), self._count, self._file_limit)

    def _target(self) -> Target:
        tokens = self._lexicon.added_with_system or self._template_tokens
        return Target(self._client, self._dialect, self._redactor, tokens)

    def _use_template_args(self, template_args: dict[str, Any]) -> None:
        """Send these with every request from now on, and warn of any that the server ignores."""
        arguments = template_args | self._own_template_args
        if not arguments or arguments == self._checked_template_args:
            return
        self._checked_template_args = arguments
        wanted = template.with_arguments(self._dialect, arguments)
        self._dialect = dialect.negotiate(self._client, wanted, template.PROBE)[0]
        for name in template.ignored_arguments(self._client, self._dialect, arguments):
            self.notices.add("no_effect.server_argument", name=name)

    def meters(self) -> list[Meter]:
        return [self._sender] if self._sender else []

    def run(self, job: Job, stopwatch: Stopwatch) -> Iterable[Trace]:
        assert self._sender
        with self._server.taking_turns(stopwatch) if self._server else nullcontext():
            traces = self._sender.send(stopwatch.progress)
        self._check_server()
        return traces

    def run_live(self, job: Job, stopwatch: Stopwatch, outlet: Outlet) -> Iterable[Trace]:
        def ending() -> Ending | None:
            has_died = self._server and self._server.process.poll() is not None
            return outlet.ending() or ("drain" if has_died else None)

        sampler = MetricsSampler(self._client, self._metrics_url) if self._metrics_url else None
        sampling = sampler.sampling() if sampler else None
        traces: Iterable[Trace] = ()
        if self._sender:
            traces = self._sender.send_live(stopwatch.progress, replace(outlet, ending=ending), sampling)
        else:
            uvloop.run(clients.lead(outlet, sampling, self._server.check if self._server else lambda: None))
        try:
            self._check_server()
        except ChildDied:
            while some := list(islice(traces, _TRACES_A_SAVE)):
                outlet.save(some)
            raise
        if sampler:
            found = sampler.result()
            for cause in found.failures:
                self.notices.add("no_server_metrics.gaps" if found.readings else "no_server_metrics", cause=cause)
            outlet.server_metrics = found.series()
        return traces

    def _check_server(self) -> None:
        if self._server:
            self._server.check(patience=1 if self._may_be_dying() else 0)
            self._server.wait_until_quiet()

    def _may_be_dying(self) -> bool:
        if not self._sender:
            return bool(self._client.why_unreachable())
        latest = self._sender.driver.latest_finished
        return bool(latest and latest.error)

    def reset(self) -> None:
        pass


def pickled_target(engine: ServerEngine, progress: Progress, template_args: dict[str, Any]) -> bytes:
    """Pickle what the clients must know of the server to send a job that has these arguments. It holds the key."""
    engine._use_template_args(template_args)
    engine._client.backoff.wait(engine._client.timeout)
    return pickle.dumps(engine._target())


def pickled_counter(engine: ServerEngine, progress: Progress) -> bytes:
    """Pickle the tokenizer, for the clients."""
    return pickle.dumps(engine._count)


def _launched(settings: Settings, progress: Progress) -> LaunchedServer | None:
    """Start the server that the settings' command describes, or return None if they give a URL."""
    if ("url" in settings) == ("launch" in settings):
        raise InputError("name the server with a URL, or with launch=COMMAND, and not both")
    if "url" in settings:
        return None
    if "{port}" not in settings["launch"]:
        raise InputError("launch needs {port} where the command takes its port")
    try:
        command = shlex.split(settings["launch"])
    except ValueError as error:
        raise InputError(f"launch: {error}") from None
    return LaunchedServer([os.path.expanduser(word) for word in command], progress)  # noqa: PTH111

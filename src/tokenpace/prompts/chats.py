"""Shared prefixes and conversations for a server. Workers import this, so it uses only the standard library."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random
from typing import Any

from tokenpace.prompts.lexicon import Lexicon
from tokenpace.prompts.synthetic import Lengths
from tokenpace.records import Conversation, Prompt, Request


@dataclass(frozen=True)
class ServerLexicon(Lexicon):
    """A lexicon whose lengths include what the server's chat template adds."""

    added: int = 0
    added_with_system: int | None = None  # to a system prompt and a message. None if it takes no system prompt.

    @cached_property
    def bare(self) -> Lexicon:
        """The lexicon of the text alone."""
        return Lexicon(self.openers, self.least - self.added, self.words, lenient=True)


@dataclass(frozen=True)
class SharedPrefixes:
    """So many system prompts of one length, which requests take in turn."""

    lexicon: ServerLexicon
    seed: str
    count: int
    tokens: int
    taken: int = 0  # by the case's earlier trials, from which this one goes on
    _drawn: dict[int, str] = field(default_factory=dict, compare=False, repr=False)

    @property
    def added(self) -> int:
        """What the template adds to a prompt that has one."""
        return self.lexicon.added if self.lexicon.added_with_system is None else self.lexicon.added_with_system

    def shared_tokens(self, position: int) -> int:
        """What a perfect cache would hit: nothing on a prefix's first use, but for the one that the warm-up sent."""
        return 0 if 0 < self.taken + position < self.count else self.tokens

    def before(self, prompt: Prompt, position: int) -> Prompt:
        """Put a prefix before a prompt: as its system prompt where the server takes one, and else as text."""
        number = (self.taken + position) % self.count
        if number not in self._drawn:
            self._drawn[number] = self.lexicon.bare.draw(Random(f"{self.seed}/{number}"), self.tokens)
        prefix, has_system_role = self._drawn[number], self.lexicon.added_with_system is not None
        if isinstance(prompt, str) and not has_system_role:
            return f"{prefix} {prompt}"
        chat = Conversation.of(prompt)
        first, *others = chat.messages
        if has_system_role and first["role"] != "system":
            return replace(chat, messages=[{"role": "system", "content": prefix}, first, *others])
        return replace(chat, messages=[first | {"content": f"{prefix} {first['content']}"}, *others])


@dataclass(frozen=True)
class SyntheticChats(Sequence[Request]):
    """Random requests for a server, each drawn from the seed when it is asked for."""

    lexicon: ServerLexicon
    seed: str
    size: int
    prompt_lengths: Lengths
    answer_lengths: Lengths
    prefixes: SharedPrefixes | None = None
    turns: int | None = None

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        position = range(self.size)[index]  # This raises the IndexError that ends iteration.
        random, bare = Random(f"{self.seed}/{position}"), self.lexicon.bare
        places = range(position * (self.turns or 1), (position + 1) * (self.turns or 1))
        added = self.prefixes.added if self.prefixes else self.lexicon.added
        tokens = max(self.prompt_lengths[places[0]], added + bare.least)
        first = Request(bare.draw(random, tokens - added), self.answer_lengths[places[0]], tokens)
        if self.prefixes:
            first = _with_prefix(first, self.prefixes, position)
        if not self.turns:
            return first
        later = (Request(bare.draw(random, self.prompt_lengths[one]), self.answer_lengths[one]) for one in places[1:])
        return replace(first, shared_tokens=first.shared_tokens or 0, later_turns=tuple(later))


@dataclass(frozen=True)
class Prefixed(Sequence[Request]):
    """A data set's requests, each behind a shared prefix."""

    requests: Sequence[Request]
    prefixes: SharedPrefixes

    def __len__(self) -> int:
        return len(self.requests)

    def __getitem__(self, index: Any) -> Any:
        return _with_prefix(self.requests[index], self.prefixes, index)


def _with_prefix(request: Request, prefixes: SharedPrefixes, position: int) -> Request:
    tokens = request.prompt_tokens and request.prompt_tokens + prefixes.tokens
    prompt = prefixes.before(request.prompt, position)
    return replace(request, prompt=prompt, prompt_tokens=tokens, shared_tokens=prefixes.shared_tokens(position))


def split_turns(chat: Conversation) -> list[Conversation]:
    """Cut a recorded conversation at the assistant's answers, and leave those out.

    Tool calls stay, since the results that follow them would not fit any others.
    """
    turns: list[list[dict[str, Any]]] = [[]]
    for message in chat.messages:
        is_answer = message["role"] == "assistant" and not message.get("tool_calls")
        if is_answer and any(earlier["role"] in ("user", "tool") for earlier in turns[-1]):
            turns.append([])
        elif not is_answer or len(turns) == 1:  # A greeting that opens the conversation answers nothing.
            turns[-1].append(message)
    return [Conversation(messages, chat.tools) for messages in turns if messages]

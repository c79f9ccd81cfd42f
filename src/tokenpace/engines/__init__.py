"""The protocol that engines follow, and finding one by name.

An engine is a module that is cheap to import, named by an entry point in the group
`tokenpace.engines`. It has:

- `SETTINGS`: each key that it honours, with the type of its value. `"load.*"` stands for a family.
- `load(settings, progress) -> Engine`, which runs in a worker and imports the heavy libraries. It
  raises `InputError` for settings that it cannot use. If it honours `ranks`, each of several is given
  its `ranks.Place` as the setting `place`.
- optionally `claims(settings) -> bool`, if it is the engine for some models when none is named.
- optionally `missing() -> str | None`: how to install what it lacks here.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType
from typing import Any, Protocol

from tokenpace.commands import COMMANDS
from tokenpace.engines.memory import MemoryProbe
from tokenpace.errors import InputError, one_line, suggestion
from tokenpace.prompts.synthetic import Alphabet
from tokenpace.records import ClientLag, CommandName, Conversation, Job, Loaded, Notice, Prompt, Settings, Trace

Progress = Callable[[str], None]

_GROUP = "tokenpace.engines"


@dataclass
class Outcome:
    """What one job gave."""

    traces: Iterable[Trace]  # read once, off the clock, so a long trial need not hold them all
    compile_s: float = 0.0
    lag: ClientLag | None = None
    child_cpu_s: float = 0.0  # of a process that did the work, such as a server


class Engine(Protocol):
    loaded: Loaded
    alphabet: Alphabet
    memory: MemoryProbe

    def encode(self, prompts: Sequence[str | Conversation], template_args: dict[str, Any]) -> list[Prompt]:
        """Real prompts in the form that `run` takes."""

    def prepare(self, job: Job) -> None:
        """Called off the clock before each job."""

    def run(self, job: Job, progress: Progress) -> Outcome:
        """Does the job, with times from `time.perf_counter`. Traces are in the requests' order."""

    def reset(self) -> None:
        """Called between cases: gives back whatever the last one left behind."""

    def take_notices(self) -> list[Notice]:
        """Warnings that have come up since this was last called."""


def names() -> list[str]:
    return sorted(entry_points(group=_GROUP).names)


def named(name: str) -> ModuleType:
    known = entry_points(group=_GROUP)
    if name not in known.names:
        raise InputError(f"unknown engine {name!r}. {suggestion(name, known.names)}")
    return _imported(known[name])


def _imported(point: EntryPoint) -> ModuleType:
    try:
        module: ModuleType = point.load()
    except Exception as error:  # a plug-in can raise anything
        raise InputError(f"the engine {point.name} cannot be imported: {one_line(error)}") from error
    return module


def claiming(settings: Settings) -> str | None:
    """The engine that the model's format calls for, if any."""
    for point in sorted(entry_points(group=_GROUP), key=lambda point: point.name):
        with suppress(InputError):  # a broken plug-in must not stop the others
            if hasattr(module := _imported(point), "claims") and module.claims(settings):
                return point.name
    return None


def for_command(command: CommandName, settings: Settings) -> ModuleType:
    """The engine that does a command's work: its own, or the one that the settings name."""
    own = COMMANDS[command].engine
    return import_module(own) if own else named(str(settings["engine"]))


def family(settings: Settings, prefix: str) -> dict[str, Any]:
    """The settings under a prefix such as "load.", without it."""
    return {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}

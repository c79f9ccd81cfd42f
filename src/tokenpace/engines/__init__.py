"""The protocol that engines follow, and finding one by name.

An engine is a module that is cheap to import, named by an entry point in the group
`tokenpace.engines`. It has:

- `SETTINGS`: each key that it honours, with the type of its value. `"load.*"` stands for a family.
- `load(settings, progress) -> Engine`, which runs in a worker and imports the heavy libraries. It
  raises `InputError` for settings that it cannot use. If it honours `ranks`, each of several is given
  its `ranks.Place` as the setting `place`.
  A key of an optional type, such as `str | None`, is left out of the settings where the user gives `none`.
- optionally `SHARES_MEMORY = True`, to be given the setting `HAS_COMPANY` where other variants' workers run too.
- optionally `check(settings, cases)`, which raises `InputError` for what it cannot do, before anything is loaded.
- optionally `claims(settings) -> bool`, if it is the engine for some models when none is named.
- optionally `missing() -> str | None`: how to install what it lacks here.
- optionally `borrow(model)`, if it takes model objects: a context manager that leaves one as it was found.
- optionally `preload(settings)`, which imports its libraries and starts no thread, so that workers can be forked.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType
from typing import Any, Protocol

from tokenpace.commands import COMMANDS
from tokenpace.engines.notices import Notices
from tokenpace.engines.stopwatch import Stopwatch
from tokenpace.errors import InputError, one_line, suggestion
from tokenpace.meters import Meter
from tokenpace.prompts.synthetic import Alphabet
from tokenpace.records import Case, CommandName, Conversation, Job, Loaded, Prompt, Settings, Trace

Progress = Callable[[str], None]

HAS_COMPANY = "has_company"
# A restarted worker sets this, and then asks the Hub nothing. All rounds have the same commit, and none waits for a Hub
# that cannot be reached.
files_are_cached = False
_GROUP = "tokenpace.engines"


class Engine(Protocol):
    loaded: Loaded
    alphabet: Alphabet
    notices: Notices

    def encode(self, prompts: Sequence[str | Conversation], template_args: dict[str, Any]) -> list[Prompt]:
        """Put real prompts in the form that `run` takes. It must leave no state that a job needs."""

    def prepare(self, job: Job) -> None:
        """Do the untimed setup for a job."""

    def meters(self) -> list[Meter]:
        """Return the meters to read around the job that was just prepared, such as one of peak memory."""

    def run(self, job: Job, stopwatch: Stopwatch) -> Iterable[Trace]:
        """Do the job, and return its traces in the requests' order. They are read once, off the clock."""

    def reset(self) -> None:
        """Free whatever the last case left behind, before another begins."""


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
    """Return the engine that the model's format calls for, if any."""
    for point in sorted(entry_points(group=_GROUP), key=lambda point: point.name):
        with suppress(InputError):  # a broken plug-in must not stop the others
            if hasattr(module := _imported(point), "claims") and module.claims(settings):
                return point.name
    return None


def for_command(command: CommandName, settings: Settings) -> ModuleType:
    """Return the engine that does a command's work: its own, or the one that the settings name."""
    own = COMMANDS[command].engine
    return import_module(own) if own else named(str(settings["engine"]))


def check(command: CommandName, settings: Settings, cases: Sequence[Case]) -> None:
    """Raise `InputError` if a variant's engine can tell, without loading anything, that it cannot do this work."""
    if hasattr(engine := for_command(command, settings), "check"):
        engine.check(settings, cases)


def family(settings: Settings, prefix: str) -> dict[str, Any]:
    """Return the settings under a prefix such as "load.", without it."""
    return {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}

"""The files that a run read. Nothing that tokenpace writes may replace one."""

import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenpace.errors import InputError
from tokenpace.records import Settings
from tokenpace.results.reading import is_results_file, read_header

_FILE_OPTIONS = ("dataset", "trace", "quality", "plan")
_NEVER_LOADED = (".html", ".htm", ".md")  # in a model's or a data set's folder, but for its README.md


def named_in(options: Mapping[str, Any], settings: Iterable[Settings], folder: Path = Path()) -> list[Path]:
    """Return the files, and the folders of models and data, that options and settings name as seen from `folder`."""
    prompts = (_found(folder, options.get(name)) for name in _FILE_OPTIONS)
    others = (_found(folder, word) for one in settings for value in one.values() for word in _words(value))
    read = (path for path in others if path and (path.is_file() or any(path.glob("*config.json"))))
    return list(dict.fromkeys(filter(None, [*prompts, *read])))


def _words(value: Any) -> Iterator[str]:
    """Yield what may be a path in a setting: all of it, the FILE of FILE:FUNCTION, and each argument of a command."""
    if isinstance(value, str):
        yield from (value, value.rpartition(":")[0])
        with suppress(ValueError):
            yield from (word.rpartition("=")[2] for word in shlex.split(value))


def _found(folder: Path, name: Any) -> Path | None:
    if not (name and isinstance(name, str | os.PathLike)):
        return None
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (Path raises for an unknown user)
    return path.absolute() if os.path.exists(path) else None  # noqa: PTH110 (Path raises where a name is too long)


def of_results_file(path: Path) -> list[Path]:
    """Return a results file and what its run read.

    The run may have moved since, or be too old to list its inputs, so its paths are also tried from near the file.
    """
    found = [path := path.expanduser()]
    with suppress(OSError, InputError):
        if path.is_file():
            with path.open("rb") as file:
                header = read_header(file, path)
            settings = [variant.settings for variant in header.experiment.variants]
            found += map(Path, header.inputs)
            for folder in (Path(), path.parent, path.parent / ".."):
                found += named_in(header.experiment.options, settings, folder)
    return found


def check_replaceable(target: Path, inputs: Iterable[Path]) -> None:
    """Raise `InputError` if a file is a results file, one of these inputs, or in a folder among them."""
    try:
        if not target.is_file():
            return
        if is_results_file(target):
            raise InputError(f"{target} is a results file, which a report must not replace")
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None
    may_be_loaded = target.suffix.lower() not in _NEVER_LOADED or target.name == "README.md"
    folders = [*target.parent.resolve().joinpath(target.name).parents, *target.resolve().parents]
    places = [target, *folders] if may_be_loaded else [target]
    if any(_is_same(path, place) for path in inputs for place in places):
        raise InputError(f"{target} is one of the run's inputs, which a report must not replace")


def _is_same(one: Path, other: Path) -> bool:
    with suppress(OSError, ValueError):
        return one.samefile(other)
    return False

"""Gets a model's files from a folder or the Hugging Face Hub, with errors that say what to do.

A process asks the Hub one question about a model: which commit is it at, and with which files? Only files that the
cache lacks cost further requests. If no answer comes, the cached snapshot is used as it is.
"""

import glob
import io
import json
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from textwrap import shorten
from threading import Thread
from typing import Any

from huggingface_hub import errors, model_info, snapshot_download
from tqdm import tqdm

from tokenpace.engines import Progress, adapters
from tokenpace.errors import InputError, one_line
from tokenpace.records import Settings

# How long the Hub may take to answer: briefly if the cache can stand in for it, and longer if not.
_CACHED_SECONDS = 2
_UNCACHED_SECONDS = 10
_SNAPSHOT_PATH = re.compile(r"[^\s'\"]*/models--([^/]+)/snapshots/[0-9a-f]{40}")


class Repository:
    """One revision of a model on the Hub, and its snapshot in the local cache."""

    def __init__(self, model: str, revision: str | None, token: str | None) -> None:
        self._model = model
        self._options: dict[str, Any] = {"revision": revision, "token": token}
        self._folder = self._cached_folder()
        self._wanted: set[str] = set()
        self._info: Any = None
        self._failure: BaseException | None = None
        # The request runs in a thread because its own timeout does not cover looking up the Hub's address.
        self._answer: Future[Any] = Future()
        self._asked_at = time.monotonic()
        Thread(target=self._ask, daemon=True).start()

    def _cached_folder(self) -> Path | None:
        try:
            return Path(snapshot_download(self._model, allow_patterns=[], local_files_only=True, **self._options))
        except (errors.LocalEntryNotFoundError, errors.HFValidationError):
            return None

    def _ask(self) -> None:
        try:
            self._answer.set_result(model_info(self._model, timeout=_UNCACHED_SECONDS, **self._options))
        except Exception as error:  # The kinds of network error differ between releases of huggingface_hub.
            self._answer.set_exception(error)

    def _wait_for_answer(self, seconds: int) -> None:
        if not wait([self._answer], max(0, self._asked_at + seconds - time.monotonic())).done:
            self._failure = TimeoutError(f"no answer within {seconds} s")
        elif error := self._answer.exception():
            self._failure = error
        else:
            self._info, self._failure = self._answer.result(), None

    def download(self, patterns: Sequence[str], leave_out: str | None, progress: Progress | None) -> Path:
        """Return the snapshot's folder, after downloading the matching files that it lacks."""
        if not self._info:
            is_cached = bool(_select(self._cached_names(), patterns, leave_out))
            self._wait_for_answer(_CACHED_SECONDS if is_cached else _UNCACHED_SECONDS)
        if not self._failure:
            self._wanted |= _select([file.rfilename for file in self._info.siblings or ()], patterns, leave_out)
            if not self._is_up_to_date():
                self._download(progress)
        if not self._folder:
            raise self._error()
        return self._folder

    def _cached_names(self) -> set[str]:
        folder = self._folder
        return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()} if folder else set()

    def _is_up_to_date(self) -> bool:
        return self._folder is not None and self._folder.name == self._info.sha and self._wanted <= self._cached_names()

    def _download(self, progress: Progress | None) -> None:
        files = {"allow_patterns": list(map(glob.escape, self._wanted)), "tqdm_class": _progress_bar(progress)}
        try:
            self._folder = Path(snapshot_download(self._model, **files, **self._options))
        except Exception as error:  # The cache may still hold all that is needed. If not, this error is shown.
            self._failure = error

    def check_reachable(self) -> None:
        if self._failure:
            raise self._error()

    def _error(self) -> InputError:
        assert self._failure
        return InputError(_explain(self._failure, self._model, self._options["revision"]))


def _select(names: Iterable[str], patterns: Sequence[str], leave_out: str | None) -> set[str]:
    """Pick the paths that match a shell pattern. Only a pattern with a slash or `**` looks into subfolders."""

    def matches(name: str, pattern: str) -> bool:
        return fnmatchcase(name, pattern) and ("/" not in name or "/" in pattern or "**" in pattern)

    chosen = {name for name in names for pattern in patterns if matches(name, pattern)}
    return {name for name in chosen if not (leave_out and fnmatchcase(name, leave_out))}


def _explain(error: BaseException, model: str, revision: str | None) -> str:
    match error:
        case errors.GatedRepoError():
            return f"{model} is gated: accept its terms at huggingface.co/{model}, then run `hf auth login`"
        case errors.RevisionNotFoundError():
            return f"{model} has no revision {revision!r}"
        case errors.HFValidationError():
            return f"there is no folder {model}, and that is no Hub id either"
        case errors.RepositoryNotFoundError():
            return f"no model {model}: not a folder, and not on the Hub (for a private one, run `hf auth login`)"
        case errors.HfHubHTTPError():
            return f"the Hub refused {model}: {one_line(error)}"
    cause = shorten(one_line(error.__cause__ or error), 160, placeholder="...")
    return f"no model {model}: not a folder, not cached in full, and it could not be fetched from the Hub ({cause})"


def _progress_bar(progress: Progress | None) -> Any:
    """Make a tqdm class that reports downloaded bytes to `progress` once a second, and prints nothing."""

    class Bar(tqdm):  # type: ignore[misc]
        shown = 0.0

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            if progress and self.unit == "B" and self.n and self.total and time.monotonic() > Bar.shown + 1:
                Bar.shown = time.monotonic()
                progress(f"downloading, {self.n / 2**20:,.0f} of {self.total / 2**20:,.0f} MiB")

    return Bar


_shared_repository = cache(Repository)


def _repository(settings: Settings) -> Repository:
    return _shared_repository(settings["model"], settings.get("revision"), settings.get("load.token"))


def download(settings: Settings, progress: Progress | None, *patterns: str, leave_out: str | None = None) -> Path:
    """Return the model's folder, with the files that match these patterns in it.

    Without the Hub it may lack some. A caller that misses a file calls `check_reachable` before blaming the model.
    """
    model = Path(settings["model"])
    if model.is_dir():
        return model
    if model.exists():
        raise InputError(f"{model} is a file: name a folder with a config.json. Only llama.cpp takes GGUF files.")
    return _repository(settings).download(patterns, leave_out, progress)


def check_reachable(settings: Settings) -> None:
    """Raise an error if the model is on the Hub and only its cached files could be had."""
    if not Path(settings["model"]).exists():
        _repository(settings).check_reachable()


def fetch(model: str, name: str, revision: str | None = None, token: str | None = None) -> Path | None:
    """Return one file of a model, or None if the model exists and has no such file."""
    settings = {"model": model, "revision": revision, "load.token": token}
    file = download(settings, None, name) / name
    if file.is_file():
        return file
    check_reachable(settings)
    return None


def model_config(settings: Settings) -> Path:
    """Return the model's config.json."""
    config = fetch(settings["model"], "config.json", settings.get("revision"), settings.get("load.token"))
    if not config and fetch(settings["model"], adapters.CONFIG, settings.get("revision"), settings.get("load.token")):
        raise InputError(
            f"{settings['model']} is an adapter: name its base model, and give transformers the setting adapter"
        )
    if not config:
        raise InputError(f"{settings['model']} has no config.json. For a GGUF model, name the file or `repo:quant`.")
    return config


def localized(settings: Settings) -> Settings:
    """Return the settings with a local folder as `model`, so that a library which loads it makes no requests."""
    model_config(settings)
    code = ["*.py"] if settings.get("trust_remote_code") else []
    return settings | {"model": str(download(settings, None, "config.json", "generation_config.json", *code))}


def download_weights(settings: Settings, progress: Progress) -> list[Path]:
    """Download the files of weights that transformers would pick, and return them. There may be none."""
    for single in ("model.safetensors", "pytorch_model.bin"):  # in the order that transformers prefers
        folder = download(settings, progress, single, f"{single}.index.json")
        if (folder / single).exists():
            return [folder / single]
        if (index := folder / f"{single}.index.json").exists():
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            if missing := [glob.escape(name) for name in names if not (folder / name).exists()]:
                folder = download(settings, progress, *missing)
            if all((folder / name).exists() for name in names):
                return [folder / name for name in names]
            break
    check_reachable(settings)
    return []


@contextmanager
def refusals(what: str) -> Iterator[None]:
    """Turn the ways in which libraries refuse a model or an option into input errors."""
    try:
        yield
    except InputError as error:
        raise InputError(_with_hub_ids(str(error))) from error.__cause__
    except (ValueError, TypeError, OSError, KeyError) as error:
        cause = _with_hub_ids(one_line(error))
        if "trust_remote_code=True" in str(error):
            cause = "it comes with its own code. If you trust that, pass --trust-remote-code"
        raise InputError(f"cannot load {what}: {cause}") from error


def _with_hub_ids(message: str) -> str:
    """Replace the paths of cached snapshots with the Hub ids that the user typed."""
    return _SNAPSHOT_PATH.sub(lambda path: path[1].replace("--", "/"), message)

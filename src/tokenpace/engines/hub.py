"""Model files, from a folder or the Hugging Face Hub, with errors that say what to do."""

import io
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import shorten
from typing import Any

from huggingface_hub import errors, hf_hub_download, snapshot_download
from tqdm import tqdm

from tokenpace.engines import Progress
from tokenpace.errors import InputError, one_line
from tokenpace.records import Settings


def fetch(model: str, name: str, revision: str | None = None, token: str | None = None) -> Path | None:
    """One file of a model, or None if the model exists and has no such file."""
    if Path(model).is_dir():
        return Path(model, name) if Path(model, name).is_file() else None
    if Path(model).exists():
        raise InputError(f"{model} is a file: name a folder with a config.json. Only llama.cpp takes GGUF files.")
    with suppress(errors.EntryNotFoundError), _explained(model, revision):
        return Path(hf_hub_download(model, name, revision=revision, token=token))
    return None


def model_config(settings: Settings) -> Path:
    config = fetch(settings["model"], "config.json", settings.get("revision"), settings.get("load.token"))
    if not config:
        raise InputError(f"{settings['model']} has no config.json. For a GGUF model, name the file or `repo:quant`.")
    return config


@contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise InputError(
            f"{model} is gated: accept its terms at huggingface.co/{model}, then run `hf auth login`"
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{model} has no revision {revision!r}") from None
    except errors.HFValidationError:
        raise InputError(f"there is no folder {model}, and that is no Hub id either") from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"no model {model}: not a folder, and not on the Hub (for a private one, run `hf auth login`)"
        ) from None
    except errors.LocalEntryNotFoundError as error:
        cause = shorten(one_line(error.__cause__ or error), 160, placeholder="...")
        raise InputError(f"no model {model}: not a folder, not cached, and the Hub gave none ({cause})") from None
    except errors.EntryNotFoundError:
        raise
    except errors.HfHubHTTPError as error:
        raise InputError(f"the Hub refused {model}: {one_line(error)}") from None


@contextmanager
def refusals(what: str) -> Iterator[None]:
    """Turns the ways in which libraries refuse a model or an option into input errors."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, OSError, KeyError) as error:
        cause = one_line(error)
        if "trust_remote_code=True" in str(error):
            cause = "it comes with its own code. If you trust that, pass --trust-remote-code"
        raise InputError(f"cannot load {what}: {cause}") from error


def download(settings: Settings, progress: Progress, *patterns: str, leave_out: str | None = None) -> Path:
    """The model's folder, with these files in it. Done first, so that it shows progress and is not timed as loading."""

    class Bar(tqdm):  # type: ignore[misc]
        shown = 0.0

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            if self.unit == "B" and self.n and self.total and time.monotonic() > Bar.shown + 1:
                Bar.shown = time.monotonic()
                progress(f"downloading, {self.n / 2**20:,.0f} of {self.total / 2**20:,.0f} MiB")

    model, revision = settings["model"], settings.get("revision")
    if Path(model).is_dir():
        return Path(model)
    files: dict[str, Any] = {"allow_patterns": list(patterns), "ignore_patterns": leave_out}
    with _explained(model, revision):
        return Path(
            snapshot_download(model, revision=revision, token=settings.get("load.token"), tqdm_class=Bar, **files)
        )


def download_weights(settings: Settings, progress: Progress) -> None:
    with suppress(InputError):  # with the Hub out of reach, transformers may still find what it needs in the cache
        for single in ("model.safetensors", "pytorch_model.bin"):  # in the order that it prefers
            folder = download(settings, progress, single, f"{single}.index.json")
            if (index := folder / f"{single}.index.json").exists():
                download(settings, progress, *set(json.loads(index.read_bytes())["weight_map"].values()))
            if index.exists() or (folder / single).exists():
                return

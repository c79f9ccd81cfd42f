"""Finds a model's GGUF files, at a path or on the Hub."""

from pathlib import Path

from tokenpace.engines import Progress, downloads
from tokenpace.engines.llama_cpp import HUB_NAME
from tokenpace.engines.model_files import gguf_parts
from tokenpace.errors import InputError
from tokenpace.records import Settings


def find(settings: Settings, progress: Progress) -> list[Path]:
    """Return the model's file, or the parts of a split one in order."""
    model = settings["model"]
    if Path(model).is_file():
        if "revision" in settings:
            raise InputError(f"revision applies to models on the Hub, and {model} is a file")
        return gguf_parts(Path(model))
    if named := HUB_NAME.fullmatch(model):
        return gguf_parts(_download(settings | {"model": named[1]}, named[2], progress))
    if model.lower().endswith(".gguf"):
        raise InputError(f"there is no file {model}")
    raise InputError(f"llama.cpp takes a .gguf file or a Hub `repo:quant`, and {model} is neither")


def is_on_the_hub(model: str) -> bool:
    return bool(HUB_NAME.fullmatch(model)) and not Path(model).is_file()


def _download(settings: Settings, quant: str, progress: Progress) -> Path:
    """Download the files of one quantization, and return the first."""
    any_case = "".join(f"[{letter.lower()}{letter.upper()}]" for letter in quant)
    patterns = [f"*[-._]{any_case}.gguf", f"*[-._]{any_case}-?????-of-?????.gguf"]
    folder = downloads.download_matching(settings, patterns, "*mmproj*", progress)
    found = {gguf_parts(path)[0] for one in patterns for path in folder.rglob(one) if "mmproj" not in path.name}
    if not found:
        raise InputError(f"found no GGUF file of the quantization {quant} in {settings['model']}")
    # The shortest name wins, so that Q4_0 does not mean UD-Q4_0.
    first, *others = sorted(found, key=lambda path: (len(path.name), path.name))
    if others and len(others[0].name) == len(first.name):
        raise InputError(f"{quant} could mean {first.name} or {others[0].name}: give more of the name")
    return first

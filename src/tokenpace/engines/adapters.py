"""Lets an adapter's folder be given in place of a model."""

from pathlib import Path

from tokenpace.engines.model_files import read_json
from tokenpace.errors import InputError
from tokenpace.records import Settings

CONFIG = "adapter_config.json"


def with_base_model(settings: Settings) -> Settings:
    """If `model` is an adapter's folder, return settings that load its base model and then it."""
    folder = Path(settings["model"])
    if not (folder / CONFIG).is_file() or (folder / "config.json").is_file():
        return settings
    if "adapter" in settings:
        raise InputError(
            f"{folder} is an adapter, and so is adapter={settings['adapter']}: name the base model instead"
        )
    config = read_json(folder / CONFIG)
    base = config.get("base_model_name_or_path")
    if not (base and isinstance(base, str)):
        raise InputError(f"{folder / CONFIG} names no base model: give that as MODEL, with --set adapter={folder}")
    implied = {"revision": config["revision"]} if config.get("revision") else {}
    if (folder / "tokenizer.json").is_file():  # Training may have given it new tokens or another chat template.
        implied["tokenizer"] = settings["model"]
    return implied | settings | {"model": base, "adapter": settings["model"]}

"""Recipes: a candidate's settings as its engine's own code or command line.

A recipe is made from the saved settings, with every value quoted, and leaves none out. Each engine's module lists the
settings that it can write. With any other, the recipe is the tokenpace command, and a note says why.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from tokenpace.naming import flag_name
from tokenpace.quoting import for_shell
from tokenpace.records import Experiment, Run, Settings
from tokenpace.records.hidden import HIDDEN, is_hidden
from tokenpace.summary.sentences import listed
from tokenpace.tuning.recipes import llama_cpp, mlx, transformers
from tokenpace.tuning.recipes.python_code import Source

_SCRIPTS: dict[str, tuple[set[str], Callable[[Source], list[str]]]] = {
    "transformers": (transformers.SETTINGS, transformers.script),
    "mlx": (mlx.SETTINGS, mlx.script),
}
_OF_ANY_ENGINE = {"engine", "price", "python"}
_PROMPT_OPTIONS = ("dataset", "dataset_config", "split", "column", "samples", "chat", "template_arg", "ignore_eos")
# At these values a setting asks for nothing.
_IDLE = {"batching": "static", "ranks": 1, "pipeline": False, "random_weights": False}


@dataclass(frozen=True)
class Recipe:
    text: str
    language: Literal["python", "shell"]
    notes: list[str]


def recipe(run: Run, name: str) -> Recipe:
    """Write the recipe of a candidate that has run."""
    saved = next(variant.settings for variant in run.experiment.variants if variant.name == name)
    secrets = [key for key, value in (run.loaded[name].settings | saved).items() if is_hidden(value)]
    asked = {key: value for key, value in saved.items() if key not in secrets}
    in_effect = {key: value for key, value in run.loaded[name].settings.items() if not is_hidden(value)}
    lengths = [trace.prompt_tokens for trial in run.race.trials if trial.variant == name for trace in trial.traces]
    source = Source(asked, in_effect, run.experiment.cases[0], max(lengths, default=0))
    notes = []
    if secrets:
        notes.append(f"It also had {listed(secrets)}, which is secret and was not saved: add it yourself.")
    if HIDDEN in json.dumps(asked):
        notes.append(f"Part of a setting was secret, and shows as {HIDDEN}: put it back.")
    for level in (level for level in run.experiment.options["levels"] if level["path"] == asked.get("model")):
        words = ["llama-quantize", "--allow-requantize", level["source"], level["path"], level["name"]]
        notes.append(f"tune made that file with: {' '.join(map(for_shell, words))}")
    try:
        text, language = _in_own_terms(source)
    except (_Unwritable, KeyError, TypeError, ValueError, AttributeError) as error:
        cause = str(error) if isinstance(error, _Unwritable) else "these settings"  # from another release, or damaged
        why = f"No recipe in the engine's own terms covers {cause}, so this is the command that measures it."
        return Recipe(_tokenpace_command(asked, run.experiment), "shell", [why, *notes])
    return Recipe(text, language, notes)


class _Unwritable(Exception):
    """Its message names what no recipe covers."""


def _in_own_terms(source: Source) -> tuple[str, Literal["python", "shell"]]:
    engine, variables = source.asked["engine"], _variables(source.asked | source.in_effect)
    if engine == "llama.cpp":
        _check_covered(source, llama_cpp.SETTINGS)
        own, words = llama_cpp.command(source)
        return " \\\n  ".join([" ".join(_assignments(own | variables)), *words]), "shell"
    if engine not in _SCRIPTS:
        raise _Unwritable(f"engine={engine}")
    known, script = _SCRIPTS[engine]
    _check_covered(source, known)
    lines = script(source)
    if not variables and "python" not in source.asked:
        return "\n".join(lines), "python"
    # Some variables are read as Python starts, so the script cannot set them itself.
    start = [*_assignments(variables), for_shell(source.asked.get("python", "python")), "-", "<<'END'"]
    return "\n".join([" ".join(start), *lines, "END"]), "shell"


def _check_covered(source: Source, known: set[str]) -> None:
    def is_covered(key: str, value: Any) -> bool:
        family, dot, rest = key.partition(".")
        if dot:
            return (family == "env" or f"{family}.*" in known) and rest.isascii() and rest.isidentifier()
        return (
            key in known | _OF_ANY_ENGINE or _IDLE.get(key) == value or (key, value) == ("quantize_activations", False)
        )

    # A checkpoint can switch this on by itself, and a script would have to do as the engine did.
    implied = {"quantize_activations": True} if source.in_effect.get("quantize_activations") else {}
    if lacking := [key for key, value in (source.asked | implied).items() if not is_covered(key, value)]:
        raise _Unwritable(listed(lacking))


def _variables(settings: Settings) -> dict[str, str]:
    variables = {key.removeprefix("env."): str(value) for key, value in settings.items() if key.startswith("env.")}
    return variables | ({"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"} if settings.get("tf32") else {})


def _assignments(variables: dict[str, str]) -> list[str]:
    if odd := [f"env.{name}" for name in variables if not (name.isascii() and name.isidentifier())]:
        raise _Unwritable(listed(odd))
    return [f"{name}={for_shell(value)}" for name, value in variables.items()]


def _tokenpace_command(settings: Settings, experiment: Experiment) -> str:
    def text(key: str, value: Any) -> str:
        is_plain = isinstance(value, str) and not key.startswith(("load.", "generate."))  # Those are read as JSON.
        return value if is_plain else json.dumps(value)

    case = experiment.cases[0]
    words = ["tokenpace", "run"]
    for name in case.size_names():
        words += [flag_name(name), case.size_text(name).replace(",", "")]
    for name in _PROMPT_OPTIONS:
        if isinstance(value := experiment.options.get(name), dict):
            words += [word for key, inner in value.items() for word in (flag_name(name), f"{key}={text(key, inner)}")]
        elif value:
            words += [flag_name(name)] if value is True else [flag_name(name), str(value)]
    words += [word for key, value in settings.items() for word in ("--set", f"{key}={text(key, value)}")]
    return " ".join(map(for_shell, words))

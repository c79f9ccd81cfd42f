"""Turns a saved experiment back into the command that repeats its run."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import asdict
from itertools import takewhile
from math import prod
from pkgutil import resolve_name
from typing import Any, Literal, get_args, get_origin

from tokenpace import engines
from tokenpace.commands import COMMANDS
from tokenpace.errors import InputError
from tokenpace.naming import flag_name
from tokenpace.plan.grid import declared_key, json_or_text
from tokenpace.plan.options import Plan
from tokenpace.plan.values import as_text, pair_texts
from tokenpace.quoting import for_shell
from tokenpace.records import Budget, Case, CommandName, Experiment, Loaded, Settings, Variant

_MOST_COMMANDS = 20
# Left unset, these follow from the checkpoint and the other settings, the same on any machine. Naming them can be
# refused (quantization=int4 on a checkpoint that is quantized already) or draw a warning that they had no effect.
_IMPLIED = {
    *("quantization", "quantize_activations", "kv_cache", "batching", "logits", "kernels", "compile"),
    *("prefill_step_size", "generate.top_k", "endpoint"),
}
# Each of these cannot be given beside the library's own option for the same thing.
_RIVALS = {"attention": "load.attn_implementation", "device": "load.device_map"}


def repeat_commands(experiment: Experiment, budget: Budget, loaded: Mapping[str, Loaded] | None = None) -> list[str]:
    """Return the command line that repeats a run, or several if its cases are not one product of lists.

    With `loaded`, the command also fixes what each engine chose by itself, such as the device and the number of
    threads. Secrets were never saved, and show as *** and a digest.
    """
    if any(one.start.in_caller for one in (loaded or {}).values()):
        return ["# This run measured model objects, so only the Python code that made them can repeat it."]
    variants = [_as_typed(experiment.command, one, (loaded or {}).get(one.name)) for one in experiment.variants]
    if (fixed := experiment.options.get("fixed")) is not None:  # A tune that found its candidates will do so again.
        variants = [Variant("default", {k: v for k, v in variants[0].settings.items() if k in fixed})]
    kind = resolve_name(COMMANDS[experiment.command].plan)
    rest = _variants(variants) + _options(kind, experiment.options | asdict(budget))
    grids = _grids(experiment.cases)
    words = (["tokenpace", experiment.command, *_sizes(grid), *rest] for grid in grids[:_MOST_COMMANDS])
    lines = [" ".join(map(for_shell, line)) for line in words]
    if len(grids) > _MOST_COMMANDS:
        lines.append(f"# and so on, for {len(grids) - _MOST_COMMANDS:,} more")
    return lines


def _as_typed(command: CommandName, variant: Variant, loaded: Loaded | None) -> Variant:
    """Return a variant with all the settings that repeat it, each as the text that gives its value."""
    try:
        accepted = engines.for_command(command, variant.settings).SETTINGS
    except InputError:  # The run used a plug-in that is not installed here, so what it accepts is unknown.
        accepted = {}
    texts = {}
    for key, value in (variant.settings | _chosen(variant, loaded.settings if loaded else {}, accepted)).items():
        would_read_as_json = _kind(key, accepted) is Any and json_or_text(as_text(value)) != value
        texts[key] = json.dumps(value) if would_read_as_json else as_text(value)
    return Variant(variant.name, texts)


def _chosen(variant: Variant, in_effect: Settings, accepted: dict[str, Any]) -> Settings:
    """Return the settings that a variant left to its engine, at the values that were in effect."""
    chosen = {
        key: value
        for key, value in in_effect.items()
        if variant.settings.get(key, "auto") == "auto"
        and _can_be_asked_for(value, _kind(key, accepted))
        and _is_safe_to_name(key, in_effect)
    }
    if in_effect.get("tf32"):
        chosen["env.TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "1"
    return chosen


def _kind(key: str, accepted: dict[str, Any]) -> Any:
    """Return the type that an engine declares for a setting, or None if it has no such setting."""
    return (accepted | {"env.*": str}).get(declared_key(key))


def _can_be_asked_for(value: Any, kind: Any) -> bool:
    if kind is None or value is None:
        return False
    return value in get_args(kind) if get_origin(kind) is Literal else True


def _is_safe_to_name(key: str, in_effect: Settings) -> bool:
    """Tell whether asking for a setting's value would give the same run as leaving it to the engine did."""
    if key in _IMPLIED or _RIVALS.get(key) in in_effect:
        return False
    if key == "device" and in_effect[key] != "cpu":
        # A model that was spread over GPUs reports a list of them, or one rank's, and neither can be asked for.
        return "," not in in_effect[key] and in_effect.get("ranks", 1) == 1
    if key == "threads" and in_effect.get("mode") == "sequential":
        return bool(in_effect[key] == 1)  # A tokenizer uses more threads only for a batch, and warns of them otherwise.
    return True


def _within_variant(pair: str) -> str:
    """Quote a pair for `--variant` to split. Double quotes stay readable inside the shell's single ones."""
    return pair if shlex.quote(pair) == pair else '"' + pair.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _variants(variants: list[Variant]) -> list[str]:
    """Spell the settings: `--set` for those that all variants share, and a `--variant` for the rest of each."""
    first, *others = variants
    shared = {k: v for k, v in first.settings.items() if all((k, v) in one.settings.items() for one in others)}
    words = [word for pair in pair_texts(shared) for word in ("--set", pair)]
    if not others and first.name == "default":
        return words
    for variant in variants:
        own = pair_texts({key: value for key, value in variant.settings.items() if key not in shared})
        named = own if " ".join(own) == variant.name else [f"name={variant.name}", *own]
        words += ["--variant", " ".join(map(_within_variant, named))]
    return words


def _options(kind: type[Plan], saved: dict[str, Any]) -> list[str]:
    """Spell the options that differ from their defaults."""
    words = []
    for name, flag in kind.flags().items():
        value = saved.get(name)
        if value is None and flag.metavar.endswith("|none") and kind.model_fields[name].default is not None:
            value = "none"
        if value is None or value == kind.model_fields[name].default:
            continue
        if name == "slo":
            values = [",".join(f"{key}={seconds}s" for key, seconds in value.items())]
        elif flag.metavar == "SIZE":
            values = [f"{value / 2**20:.9f}".rstrip("0").rstrip(".") + "MiB"]
        elif flag.metavar == "PERCENT":
            values = [f"{value * 100:g}%"]
        else:
            values = pair_texts(value) if isinstance(value, dict) else [as_text(value)]
        words += [word for one in values for word in (flag_name(name), one)] if flag.metavar else [flag_name(name)]
    return words


def _grids(cases: list[Case]) -> list[dict[str, list[Any]]]:
    """Split the cases, in order, into groups that are each a product of lists, and as long as they can be."""
    waiting = [{key: case.size_text(key).replace(",", "") for key in case.size_names()} for case in cases]
    grids = []
    while waiting:
        seen: dict[str, dict[Any, None]] = {key: {} for key in waiting[0]}
        length = 0
        for count, sizes in enumerate(takewhile(lambda one: one.keys() == waiting[0].keys(), waiting), start=1):
            for key, value in sizes.items():
                seen[key][value] = None
            if prod(map(len, seen.values())) == count:
                length = count
            elif prod(map(len, seen.values())) > len(waiting):
                break
        grids.append({key: list(dict.fromkeys(sizes[key] for sizes in waiting[:length])) for key in seen})
        del waiting[:length]
    return grids


def _sizes(grid: dict[str, list[Any]]) -> list[str]:
    return [word for key, values in grid.items() for word in (flag_name(key), ",".join(map(str, values)))]

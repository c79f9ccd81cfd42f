"""From a saved experiment back to the command that repeats its run."""

import json
import shlex
from dataclasses import asdict
from itertools import takewhile
from math import prod
from typing import Any

from tokenpace.plan.build import flag_name
from tokenpace.plan.options import LoadPlan, Plan, RunPlan, TokenizePlan
from tokenpace.records import Budget, Case, Experiment, Settings

_PLANS: dict[str, type[Plan]] = {plan.command: plan for plan in (RunPlan, TokenizePlan, LoadPlan)}
_MOST_COMMANDS = 20


def commands(experiment: Experiment, budget: Budget) -> list[str]:
    """The command line that repeats a run, or several where its cases are no product of lists.

    Secrets were never saved, and show as ***.
    """
    rest = _variants(experiment) + _options(_PLANS[experiment.command], experiment.options | asdict(budget))
    grids = _grids(experiment.cases)
    lines = [shlex.join(["tokenpace", experiment.command, *_sizes(grid), *rest]) for grid in grids[:_MOST_COMMANDS]]
    return lines + [f"# and so on, for {len(grids) - _MOST_COMMANDS:,} more"] * (len(grids) > _MOST_COMMANDS)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _pairs(settings: Settings) -> list[str]:
    return [f"{key}={_text(value)}" for key, value in settings.items()]


def _variants(experiment: Experiment) -> list[str]:
    first, *others = experiment.variants
    shared = {k: v for k, v in first.settings.items() if all((k, v) in one.settings.items() for one in others)}
    words = [word for pair in _pairs(shared) for word in ("--set", pair)]
    for variant in experiment.variants if others or first.name != "default" else ():
        own = _pairs({key: value for key, value in variant.settings.items() if key not in shared})
        words += ["--variant", shlex.join(own if " ".join(own) == variant.name else [f"name={variant.name}", *own])]
    return words


def _options(kind: type[Plan], saved: dict[str, Any]) -> list[str]:
    words = []
    for name, flag in kind.flags().items():
        value = saved.get(name)
        if value is None or value == kind.model_fields[name].default:
            continue
        if name == "slo":
            values = [",".join(f"{key}={seconds}s" for key, seconds in value.items())]
        elif flag.metavar == "PERCENT":
            values = [f"{value * 100:g}%"]
        else:
            values = _pairs(value) if isinstance(value, dict) else [_text(value)]
        words += [word for one in values for word in (flag_name(name), one)] if flag.metavar else [flag_name(name)]
    return words


def _grids(cases: list[Case]) -> list[dict[str, list[Any]]]:
    """The cases as products of lists, each as long a run of them as there is."""
    waiting = [{key: value for key, value in case.sizes().items() if value} for case in cases]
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

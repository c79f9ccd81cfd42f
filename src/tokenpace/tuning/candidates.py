"""A tune's candidates: those that the user gave, or else those that it finds, less what an engine cannot do."""

from contextlib import suppress
from pathlib import Path

from tokenpace import engines
from tokenpace.engines.objects import has_model_object
from tokenpace.errors import InputError
from tokenpace.pauses import monotonic
from tokenpace.plan import grid
from tokenpace.records import Settings, Variant
from tokenpace.redaction import Redactor
from tokenpace.tuning.options import LeftOut, RacePlan, TunePlan, check_tuning
from tokenpace.tuning.search_space import SearchSpace, search_space


def with_candidates(plan: TunePlan, progress: engines.Progress = lambda _: None) -> tuple[RacePlan, list[Variant]]:
    """Work the candidates out. The first is the baseline."""
    started = monotonic()
    check_tuning(plan, grid.cases(plan))
    is_by_hand = bool(plan.vary or plan.variant)
    variants, space = _given(plan) if is_by_hand else _found(plan, progress)
    redactor = Redactor([plan.set, plan.variant, plan.vary])
    left_out = [LeftOut(redactor.text(one.name), redactor.text(one.reason)) for one in space.left_out]
    if len(variants) < 2:
        why = "".join(f" ({one.name}: {one.reason})" for one in left_out[:1])
        raise InputError(f"there is only one candidate{why}, and so nothing to choose: give more with --vary")
    race = RacePlan.model_construct(
        plan.model_fields_set,
        **dict(plan),
        builds_on=space.builds_on,
        levels=space.levels,
        left_out=left_out,
        fixed=None if is_by_hand else list(plan.set),
        started=started,
    )
    return race, variants


def _variant(plan: TunePlan, listed: Settings, varied: Settings) -> Variant:
    """Spell one candidate out. It raises `InputError` if its engine cannot do it."""
    own = {"variant": [listed], "vary": {key: [value] for key, value in varied.items()}, "baseline": None}
    (variant,) = grid.variants(plan.model_copy(update=own))
    if has_model_object(variant.settings):
        raise InputError("tune loads each candidate anew, so it takes a model's name or folder, and not an object")
    engines.check(plan.command, variant.settings, grid.cases(plan))
    return variant


def _found(plan: TunePlan, progress: engines.Progress) -> tuple[list[Variant], SearchSpace]:
    """Find the candidates for a model, and leave out those that their engine refuses."""
    if plan.baseline:
        raise InputError(
            "--baseline picks among the variants that you give. Without them, the baseline is MODEL as it is"
        )
    baseline = _variant(plan, {}, {})
    fixed = {key: baseline.settings.get(key) for key in plan.set}
    space = search_space(baseline.settings, fixed, grid.cases(plan)[0], Path(plan.gguf_folder).expanduser(), progress)
    variants: dict[str, Variant] = {}
    for name, settings in space.settings.items():
        if not all(parent in variants for parent in space.builds_on.get(name, ())):
            continue  # The note on what it builds on covers it.
        try:
            variants[name] = _variant(plan, {"name": name, "engine": baseline.settings["engine"]} | settings, {})
        except InputError as error:
            space.left_out.append(LeftOut(name, str(error).partition(" Choose from: ")[0]))
    for variant in variants.values():
        if any(level.path == variant.settings["model"] for level in space.levels):
            variant.settings.pop("revision", None)  # That was of the source, on the Hub.
    space.builds_on = {name: parents for name, parents in space.builds_on.items() if name in variants}
    return list(variants.values()), space


def _given(plan: TunePlan) -> tuple[list[Variant], SearchSpace]:
    """Take the combinations of --variant and --vary. Where one engine lacks a varied setting, it races without it."""
    combinations = grid.combinations(plan.variant, plan.vary, "candidates")
    accepted = [_accepted_keys(plan, listed, varied) for listed, varied in combinations]
    variants: list[Variant] = []
    space = SearchSpace(plan.set)
    for (listed, varied), own in zip(combinations, accepted, strict=True):
        lacking = set().union(*accepted) - own if own else set()
        kept = {key: value for key, value in varied.items() if grid.declared_key(key) not in lacking}
        try:
            variant = _variant(plan, listed, kept)
        except InputError as error:
            if not (variants and varied):  # The baseline, and a variant that was typed out in full, must be right.
                raise
            space.left_out.append(LeftOut(_name(listed | varied), str(error)))
            continue
        if kept != varied:
            reason = f"the {variant.settings['engine']} engine has no such setting, and races without it"
            space.left_out += [LeftOut(f"{key} for {variant.name}", reason) for key in varied if key not in kept]
        if kept == varied or variant not in variants:
            variants.append(variant)
    space.left_out = list(dict.fromkeys(space.left_out))
    return grid.baseline_first(variants, plan.baseline), space


def _accepted_keys(plan: TunePlan, listed: Settings, varied: Settings) -> set[str]:
    """The keys that a combination's engine takes, or none if it has no engine."""
    with suppress(InputError):
        deciding = {key: value for key, value in varied.items() if key in ("engine", "model")}
        return set(engines.for_command(plan.command, _variant(plan, listed, deciding).settings).SETTINGS)
    return set()


def _name(settings: Settings) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())

"""A run's last record, with its devices' limits. Measured once the workers are gone, they disturb no trial."""

from functools import cache

from tokenpace.errors import InputError, MeasureError
from tokenpace.hardware.limits import limits_of
from tokenpace.records import DeviceLimits, End, Loaded, ModelShape, Notice, Variant
from tokenpace.results.writing import ResultsFile
from tokenpace.runner.display import Display


def finish(results: ResultsFile, variants: list[Variant], display: Display) -> None:
    @cache
    def measured(device: str, *host: tuple[str, str]) -> DeviceLimits | None:
        display.stage(f"Finding the limits of {device}")
        try:
            return limits_of(device, dict(host))
        except (InputError, MeasureError) as error:  # the trials stand without them
            results.add(Notice("no_limits", f"The limits of {device} could not be measured: {error}"))
            return None

    run, found = results.run, {}
    for variant in variants:
        loaded = run.loaded.get(variant.name)
        if not (
            loaded and loaded.hardware and isinstance(loaded.shape, ModelShape) and run.requests_sent(variant.name)
        ):
            continue
        if not loaded.shape.is_cached(loaded.hardware, run.header.environment):
            found[variant.name] = measured(loaded.hardware, *_host(variant, loaded))
    results.add(End({name: limits for name, limits in found.items() if limits} or None))


def _host(variant: Variant, loaded: Loaded) -> list[tuple[str, str]]:
    """The settings that decide which device and which torch a name such as cuda:0 stands for."""
    has_torch = "torch" in loaded.libraries
    return [
        (k, v) for k, v in variant.settings.items() if k.endswith("_VISIBLE_DEVICES") or (k == "python" and has_torch)
    ]

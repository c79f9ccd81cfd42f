"""A run's last record, with its devices' limits. Measured once the workers are gone, they disturb no trial."""

from functools import cache

from tokenpace.errors import InputError, MeasureError
from tokenpace.machine.limits import limits_of
from tokenpace.records import End, Limits, Run, Shape, Variant
from tokenpace.runner.display import Display


def ending(run: Run, variants: list[Variant], display: Display) -> End:
    @cache
    def measured(device: str, *host: tuple[str, str]) -> Limits | None:
        display.stage(f"Finding the limits of {device}")
        try:
            return limits_of(device, dict(host))
        except (InputError, MeasureError) as error:  # the trials stand without them
            display.log(f"The limits of {device} could not be measured: {error}")
            return None

    found = {}
    for variant in variants:
        loaded = run.loaded.get(variant.name)
        if not (loaded and loaded.hardware and isinstance(loaded.shape, Shape) and run.requests_sent(variant.name)):
            continue
        if not loaded.shape.is_cached(loaded.hardware, run.header.environment):
            host = [(key, value) for key, value in variant.settings.items() if key.startswith(("python", "env."))]
            found[variant.name] = measured(loaded.hardware, *host)
    return End({name: limits for name, limits in found.items() if limits} or None)

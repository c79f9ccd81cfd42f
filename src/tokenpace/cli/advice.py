"""The commands that give advice before anything is measured."""

from contextlib import closing
from os.path import expanduser
from typing import Annotated, Any

import typer

from tokenpace.cli.flags import Json, with_flags
from tokenpace.cli.output import plain_errors, show_answer
from tokenpace.cli.progress import StderrDisplay
from tokenpace.plan.options import FitOptions


@with_flags(FitOptions)
def fit(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id or a folder.")],
    *,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Work out whether a model will fit, and its speed ceiling.

    It reads the model's config, and downloads no weights.

    \b
    Example:
      tokenpace fit MODEL -p 4k -g 512 -b 8 --dtype bfloat16 --memory 24GiB
    """
    from tokenpace.advice import fit as fitting
    from tokenpace.plan.build import validate
    from tokenpace.report.advice import fit_layout

    with plain_errors():
        answer = fitting.fit(expanduser(model), validate(FitOptions, options))  # noqa: PTH111 (Path would drop "./")
        show_answer(answer, fit_layout, as_json)


def doctor(as_json: Json = False) -> None:
    """Show this machine's devices, limits, engines and noise."""
    from tokenpace.advice.doctor import examine
    from tokenpace.report.advice import doctor_layout

    with plain_errors(), closing(StderrDisplay(verbose=False)) as display:
        answer = examine(display.stage)
    with plain_errors():
        show_answer(answer, doctor_layout, as_json)

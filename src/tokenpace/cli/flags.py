"""Turns declared options into a command's flags."""

from collections.abc import Callable
from inspect import Parameter, signature
from typing import Annotated, Any, TypeVar

import typer

from tokenpace.cli.help import COMMON
from tokenpace.naming import flag_name
from tokenpace.plan.options import Flag, Options

F = TypeVar("F", bound=Callable[..., None])

Json = Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")]
Details = Annotated[bool, typer.Option("--details", help="Print every table, and not only the answer and one.")]


def with_flags(kind: type[Options], *common: str, and_those_of: Callable[..., None] | None = None) -> Callable[[F], F]:
    """Give a command a flag for each option. Its `**options` gets them unparsed, or None: the plan parses them.

    The options named in `common` lead its help, in that order. Its last flags are its own keyword-only parameters, or
    those of `and_those_of`, a function to which it passes its options.
    """

    def decorate(command: F) -> F:
        flags = kind.flags()
        sections = dict.fromkeys(common, COMMON) | {
            name: one.group for name, one in flags.items() if name not in common
        }
        parameters = [
            *(one for one in signature(command).parameters.values() if one.kind is one.POSITIONAL_OR_KEYWORD),
            *(
                _parameter(name, flags[name], kind.model_fields[name].default, title)
                for name, title in sections.items()
            ),
            *(one for one in signature(and_those_of or command).parameters.values() if one.kind is one.KEYWORD_ONLY),
        ]
        command.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {one.name: one.annotation for one in parameters}
        return command

    return decorate


def _parameter(name: str, flag: Flag, default: Any, section: str) -> Parameter:
    option = typer.Option(
        flag_name(name),
        *flag.aliases,
        help=flag.help + (f" Default: {_shown(default, flag.metavar)}." if default else ""),
        metavar=flag.metavar or None,
        show_default=False,
        rich_help_panel=section,
    )
    value: Any = (list[str] if flag.repeats else str) if flag.metavar else bool
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[value | None, option])


def _shown(default: Any, metavar: str) -> str:
    if isinstance(default, list):
        return ",".join(map(str, default))
    return f"{default:.0%}" if metavar == "PERCENT" else str(default)

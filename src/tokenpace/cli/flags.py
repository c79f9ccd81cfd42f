"""Turns declared options into a command's flags."""

from collections.abc import Callable
from inspect import Parameter, signature
from typing import Annotated, Any, TypeVar

import typer

from tokenpace.cli.help import COMMON
from tokenpace.naming import flag_name
from tokenpace.plan.options import Options

F = TypeVar("F", bound=Callable[..., None])


def with_flags(kind: type[Options], *common: str) -> Callable[[F], F]:
    """Give a command a flag for each option. Its `**options` gets them unparsed, or None: the plan parses them.

    The options named in `common` lead its help, in that order.
    """

    def decorate(command: F) -> F:
        own = [one for one in signature(command).parameters.values() if one.kind is not one.VAR_KEYWORD]
        sections = dict.fromkeys(common, COMMON) | {
            name: flag.group for name, flag in kind.flags().items() if name not in common
        }
        first = [one for one in own if one.kind is not one.KEYWORD_ONLY]
        parameters = [*first, *(_parameter(kind, *one) for one in sections.items()), *own[len(first) :]]
        command.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {one.name: one.annotation for one in parameters}
        return command

    return decorate


def _parameter(kind: type[Options], name: str, section: str) -> Parameter:
    flag, default = kind.flags()[name], kind.model_fields[name].default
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

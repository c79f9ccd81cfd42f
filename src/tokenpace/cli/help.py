"""A command's --help, with its flags in sections."""

from typing import Any

from typer.core import TyperCommand

from tokenpace.plan.options import GROUPS, OUTPUT

COMMON = "Common"
_ARGUMENTS = "Arguments"


class SectionedCommand(TyperCommand):
    """Lists each flag under its `rich_help_panel`. Typer does so only in rich's panels, which cut long flags short."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in (_ARGUMENTS, COMMON, *GROUPS)}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                title = _ARGUMENTS if is_argument else getattr(parameter, "rich_help_panel", None) or OUTPUT
                sections[title].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

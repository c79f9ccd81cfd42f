"""The page: findings, charts, tables, and then what is needed to check or repeat them."""

from base64 import b64encode
from collections.abc import Mapping
from hashlib import sha256
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from tokenpace.metrics.table import METRICS
from tokenpace.records import Run
from tokenpace.report import heading, layout
from tokenpace.report.document import Column, Table, printable
from tokenpace.report.html.charts import charts
from tokenpace.report.html.details import details
from tokenpace.report.html.findings import findings
from tokenpace.report.numbers import NOTHING, number, size
from tokenpace.summary.schema import Figures

_templates = Environment(
    loader=PackageLoader(__package__ or "", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["printable"] = printable
_templates.tests["table"] = lambda block: isinstance(block, Table)


def fragment(figures: Figures) -> str:
    """The terminal's report as HTML, for a notebook."""
    blocks: Any = _templates.get_template("blocks.html").module
    return "".join(blocks.section(section) for section in layout.layout(figures))


def render(figures: Figures, runs: Mapping[str, Run], commands: list[str]) -> str:
    from tokenpace.report.html import plots  # matplotlib takes half a second to import

    script = files(__package__).joinpath("save.js").read_text()
    known = {name for row in figures["rows"] for name, metric in row["metrics"].items() if metric["value"] is not None}
    title, *subtitles = heading.heading(figures)
    return _templates.get_template("page.html").render(
        title=title,
        subtitles=subtitles,
        findings=findings(figures),
        charts=[(chart, plots.svg(chart), plots.left_out(chart)) for chart in charts(figures, details(runs))],
        tables=[*layout.measurements(figures), layout.speedups(figures)],
        problems=layout.row_notes(figures) + layout.warnings(figures),
        environment=[_environments(runs), _software(figures)],
        definitions=[(metric.label, metric.definition) for name, metric in METRICS.items() if name in known],
        commands=commands,
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )


def _environments(runs: Mapping[str, Run]) -> Table:
    def facts(run: Run) -> dict[str, str]:
        machine = run.environment
        found = {"hardware": heading.hardware_text(machine), "CPU cache": size(machine.get("cpu_cache_bytes"))}
        found |= {
            key.replace("_", " "): str(machine.get(key) or NOTHING)
            for key in ("driver", "os", "load_average", "date", "tokenpace")
        }
        for limits in run.limits.values():
            speeds = ", ".join(f"{number(speed / 1e9)} in {dtype}" for dtype, speed in limits.matmul.items())
            found[f"limits of {limits.device}"] = f"{number(limits.bandwidth / 1e9)} GB/s; GFLOP/s: {speeds}"
        return found

    described = {label: facts(run) for label, run in runs.items()}
    keys = list(dict.fromkeys(key for one in described.values() for key in one if one[key] != NOTHING))
    columns = (Column(label, [one.get(key, NOTHING) for key in keys], True) for label, one in described.items())
    return Table([Column("", keys, True), *columns])


def _software(figures: Figures) -> Table:
    variants = figures["variants"]
    libraries = [", ".join(map(" ".join, variant["libraries"].items())) or NOTHING for variant in variants]
    return Table(
        [
            Column("variant", [variant["name"] for variant in variants], True),
            Column("settings in effect", [" ".join(heading.pairs(variant["settings"])) for variant in variants], True),
            Column("libraries", libraries, True),
        ]
    )

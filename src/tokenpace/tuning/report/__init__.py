"""What a tune puts in a report."""

from tokenpace.report.hooks import ReportHooks
from tokenpace.tuning.report import charts, sections

HOOKS = ReportHooks(body=sections.layout, charts=charts.trade_offs)

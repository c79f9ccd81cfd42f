"""Opens a run's results file, and checks before any measuring that its other files can be written."""

import os
from pathlib import Path

from tokenpace.errors import InputError
from tokenpace.plan.options import Plan
from tokenpace.records import Header
from tokenpace.results.matching import latest_like
from tokenpace.results.places import DEFAULT_FOLDER, REPORT_SUFFIXES, beside
from tokenpace.results.reading import is_results_file
from tokenpace.results.replacing import check_replaceable
from tokenpace.results.writing import ResultsFile


def report_file(plan: Plan, inputs: list[Path]) -> Path | None:
    """Return the report that `-o` names, if it names one."""
    target = plan.output and plan.output.expanduser()
    if not target or target.suffix.lower() not in REPORT_SUFFIXES:
        return None
    try:
        if (plan.resume or plan.retry_failed) and is_results_file(target):  # An earlier release gave it that name.
            return None
        if not target.parent.is_dir():
            raise InputError(f"cannot write {target}: there is no folder {target.parent}")
        if target.is_dir() or (target.exists() and not os.access(target, os.W_OK)):
            raise InputError(f"cannot write {target}: it is {'a folder' if target.is_dir() else 'read-only'}")
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None
    if (trace := getattr(plan, "perfetto", None)) and Path(trace).expanduser().resolve() == target.resolve():
        raise InputError(f"{target} cannot be both the report and the trace")
    check_replaceable(target, inputs)
    return target


def open_results(plan: Plan, header: Header, report: Path | None) -> ResultsFile:
    """Create the results file, or open the one that the plan resumes."""
    path = None if report else plan.output and plan.output.expanduser()
    if not (plan.resume or plan.retry_failed):
        return ResultsFile.create(path, header, report)
    if path:
        return ResultsFile.resume(path, header)
    near = list(filter(is_results_file, beside(report))) if report else []
    if found := latest_like(header, near or DEFAULT_FOLDER.glob("*.jsonl")):
        return ResultsFile.resume(found, header)
    if near:  # Resuming it says how its plan differs.
        return ResultsFile.resume(max(near, key=os.path.getmtime), header)
    where = f"beside {report}" if report else f"in {DEFAULT_FOLDER}/"
    raise InputError(f"nothing to resume: no file {where} has this plan. Name one with -o.")

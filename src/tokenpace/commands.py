"""The measuring commands: each names here, once, what sets it apart.

Its options are in `plan/options.py`, and `metrics/table.py` says which metrics it reports. Modules are named
as strings, so that the core imports a feature only when a run uses it.
"""

from dataclasses import dataclass, replace

from tokenpace.records import CommandName


@dataclass(frozen=True)
class Command:
    engine: str | None  # its module, or None where the setting `engine` chooses one
    workload: str  # the module in `workloads/` whose `create` makes its jobs
    main_metric: str  # the one speed that sums a trial up
    output_unit: str  # what outputs are compared by
    restarts_workers: bool = False  # between the rounds of a comparison, unless --rounds says otherwise
    measures_a_server: bool = False  # the work is done by a process that is not ours, and that remembers prompts
    ray_backend: str | None = None  # the module in `cluster/` whose `open_backend` serves --ray, if the command has it


_RUN = Command(
    None,
    "tokenpace.workloads.batches",
    "output_tps",
    "token",
    restarts_workers=True,
    ray_backend="tokenpace.cluster.backend",
)
COMMANDS: dict[CommandName, Command] = {
    "run": _RUN,
    "profile": replace(_RUN, restarts_workers=False, ray_backend=None),
    "tune": _RUN,
    "tokenize": Command(
        "tokenpace.engines.tokenizer", "tokenpace.workloads.batches", "tokenize_tps", "id", restarts_workers=True
    ),
    "load": Command(
        "tokenpace.engines.server",
        "tokenpace.workloads.traffic",
        "output_tps",
        "word",
        measures_a_server=True,
        ray_backend="tokenpace.cluster.clients",
    ),
}

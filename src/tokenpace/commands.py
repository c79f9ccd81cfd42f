"""The measuring commands: each names here, once, what sets it apart.

`metrics/table.py` says which metrics each reports. Modules are named as strings, so that the core imports a feature
only when a run uses it.
"""

from dataclasses import dataclass, replace
from importlib import import_module
from typing import Literal, TypeVar

from tokenpace.records import CommandName

Hooks = TypeVar("Hooks")


@dataclass(frozen=True)
class Command:
    plan: str  # the class of its options, as MODULE:NAME
    engine: str | None  # its module, or None where the setting `engine` chooses one
    workload: str  # the module in `workloads/` whose `create` makes its jobs
    main_metric: str  # the one speed that sums a trial up
    output_unit: str  # what outputs are compared by
    restarts_workers: bool = False  # between the rounds of a comparison, unless --rounds says otherwise
    measures_a_server: bool = False  # the work is done by a process that is not ours, and that remembers prompts
    ray_backend: str | None = None  # the module in `cluster/` whose `open_backend` serves --ray, if the command has it
    feature: str | None = None  # the package whose hooks the core calls
    takes_launcher: bool = True  # It may be started by torchrun or mlx.launch, if it has --ranks.
    always_needs_limits: bool = False  # It uses the device's limits even where the model's shape is unknown.


_RUN = Command(
    "tokenpace.plan.options:RunPlan",
    None,
    "tokenpace.workloads.batches",
    "output_tps",
    "token",
    restarts_workers=True,
    ray_backend="tokenpace.cluster.backend",
)
COMMANDS: dict[CommandName, Command] = {
    "run": _RUN,
    "profile": replace(
        _RUN,
        plan="tokenpace.profiling.options:ProfilePlan",
        feature="tokenpace.profiling",
        restarts_workers=False,
        ray_backend=None,
        always_needs_limits=True,
    ),
    "tune": replace(_RUN, plan="tokenpace.tuning.options:TunePlan", feature="tokenpace.tuning", takes_launcher=False),
    "tokenize": Command(
        "tokenpace.plan.options:TokenizePlan",
        "tokenpace.engines.tokenizer",
        "tokenpace.workloads.batches",
        "tokenize_tps",
        "id",
        restarts_workers=True,
    ),
    "load": Command(
        "tokenpace.plan.options:LoadPlan",
        "tokenpace.engines.server",
        "tokenpace.workloads.traffic",
        "output_tps",
        "word",
        measures_a_server=True,
        ray_backend="tokenpace.cluster.clients",
    ),
}


def feature_hooks(command: CommandName, module: Literal["runner", "analysis", "report"], default: Hooks) -> Hooks:
    """Return the `HOOKS` in one module of a command's feature, or `default` if the core does all of its work."""
    feature = COMMANDS[command].feature
    hooks: Hooks = import_module(f"{feature}.{module}").HOOKS if feature else default
    return hooks

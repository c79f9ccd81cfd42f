"""Where on a cluster a case was measured."""

from dataclasses import dataclass

from tokenpace.records.experiment import Budget
from tokenpace.records.model import DeviceLimits
from tokenpace.records.work import Case


@dataclass(frozen=True)
class Placed:
    """The device that a case's latest trials came from. Its hardware is like that which the header describes."""

    case: Case
    node: str  # its address
    gpu_ids: list[str]  # as in CUDA_VISIBLE_DEVICES there; none if the case had only the node's CPUs
    gpu: str | None  # their name
    budget: Budget | None  # that the case was finished with; None while it is under way
    limits: dict[str, DeviceLimits] | None = None  # by variant

"""What torch has compiled in this process, whether tokenpace or the user's own code asked for it."""

import sys


def compile_seconds() -> float:
    """Return the time that torch has spent compiling, and recording CUDA graphs, which a new shape needs too."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    spent = dynamo.calculate_time_spent() if dynamo else {}
    return float(spent.get("total_wall_time", 0.0) + spent.get("CUDAGraphNode.record", 0.0))

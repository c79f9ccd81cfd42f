"""What torch has compiled in this process, whether tokenpace or the user's own code asked for it."""

import sys


def compile_seconds() -> float:
    """Return the time that torch has spent compiling."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return float(dynamo.calculate_time_spent().get("total_wall_time", 0.0)) if dynamo else 0.0

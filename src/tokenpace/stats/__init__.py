"""Statistics: medians and speedups with their intervals."""

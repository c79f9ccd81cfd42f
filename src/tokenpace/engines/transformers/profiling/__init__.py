"""Looks inside a model as it generates. docs/profiling.md explains the method.

- `parts`: which module is in which part of the model.
- `timing`: reads a clock wherever one part gives way to another, which costs little.
- `tracing` and `operators`: run torch.profiler, which costs much more, and read its events.
"""

"""`tokenpace tune`: the fastest way to run a model, within limits on quality and memory.

The core enters through the `HOOKS` of `runner`, `analysis` and `report`.

A *candidate* is a variant of a tune, a *heat* is some of them racing together, and the *final* is the fresh trials of
the winner and the baseline. `policy` explains the search.
"""

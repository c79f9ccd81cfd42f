"""`tokenpace tune`: the fastest way to run a model, within limits on quality and memory.

The core enters through the `HOOKS` of `runner`, `analysis` and `report`. `policy` explains the search.
"""

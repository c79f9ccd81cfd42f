"""`tokenpace profile`: where a model's time goes, by part and by kind of work.

The core enters through the `HOOKS` of `runner`, `analysis` and `report`. The worker's side is in
`engines/transformers/profiling/`.
"""

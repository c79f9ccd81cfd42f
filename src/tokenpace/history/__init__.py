"""`tokenpace history`: from many results files to the runs at which speed or memory changed. It measures nothing.

`analysis.read_history` builds the JSON of `schema`, and `formats.render` draws it.
"""

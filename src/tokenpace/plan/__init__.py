"""What to measure: variants times cases. Flags, TOML and the Python API build the same plan."""

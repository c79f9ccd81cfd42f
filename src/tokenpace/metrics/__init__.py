"""The metrics: each one's formula, and the table that declares it."""

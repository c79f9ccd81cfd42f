"""The results file: JSON Lines, a header and then one record a line, only ever appended to."""

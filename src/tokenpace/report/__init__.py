"""A summary's figures, laid out for people and for other programs."""

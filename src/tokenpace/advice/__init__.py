"""Answers that need no trial: what fits, and what this machine has."""

"""Carries a plan out: sets a run up, takes the steps that its policy names, and recovers from failures."""

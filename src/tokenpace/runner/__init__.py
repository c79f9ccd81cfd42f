"""Carries a plan out: warm-up, the order of trials, when to stop, and recovery."""

"""This machine: what it can do at best, and what would disturb a measurement on it."""

"""Where prompts come from: drawn at random to an exact length, or read from files and data sets."""

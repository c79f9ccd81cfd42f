"""What only a load test has: more figures for its rows, and warnings of its own."""

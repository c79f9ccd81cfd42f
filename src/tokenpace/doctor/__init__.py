"""`tokenpace doctor`: what this machine has, and whether tokenpace measures it correctly."""

"""Each engine runs in a process of its own, so that its memory and its crashes are its own."""

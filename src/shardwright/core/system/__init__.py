"""Files, signals, the terminal and the garbage collector."""

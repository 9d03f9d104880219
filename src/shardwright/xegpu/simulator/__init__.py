"""Run a kernel in NumPy."""

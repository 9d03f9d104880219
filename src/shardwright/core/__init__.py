"""The compiler itself. It knows no dialect, and nothing of JAX."""

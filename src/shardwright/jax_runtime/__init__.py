"""Get programs from JAX, and run per-device programs in it."""

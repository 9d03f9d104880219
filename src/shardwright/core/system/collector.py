"""Python's cycle collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """Loading and planning make millions of objects that stay alive, and the cycle collector would scan them often."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.collect(1)  # Left alone, it would scan them once for each of the two young generations.
            gc.enable()

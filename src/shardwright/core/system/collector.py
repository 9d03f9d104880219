"""Python's cycle collector. Tracing and planning make millions of objects that stay alive, and it scans them often."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = 50_000  # new objects between two collections. Python's default is a few hundred or thousand.


@contextmanager
def without_collection() -> Iterator[None]:
    """For our own code. Where threads overlap, the first to come turns the collector on again."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.collect(1)  # Left alone, it would scan them once for each of the two young generations.
        gc.enable()


@contextmanager
def with_rare_collection() -> Iterator[None]:
    """For the user's code, which may leave any amount of garbage."""
    youngest, *older = gc.get_threshold()
    if not 0 < youngest < _RARELY:
        yield
        return
    gc.set_threshold(_RARELY, *older)
    try:
        yield
    finally:
        gc.set_threshold(youngest, *older)

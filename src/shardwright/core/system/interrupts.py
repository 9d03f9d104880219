"""Ctrl-C in a command.

Python makes it an exception, which waits while XLA compiles, and which JAX's and Numba's callbacks print and then drop.
So a command leaves the signal to the system, which ends the process at once and without a word.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_Handler = Callable[[int, FrameType | None], object] | signal.Handlers


@contextmanager
def _handled_by(handler: _Handler, in_place_of: _Handler) -> Iterator[None]:
    applies = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) == in_place_of
    if applies:
        signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        if applies:
            signal.signal(signal.SIGINT, in_place_of)


@contextmanager
def ending_the_process() -> Iterator[None]:
    with _handled_by(signal.SIG_DFL, in_place_of=signal.default_int_handler):
        yield


@contextmanager
def noted() -> Iterator[threading.Event]:
    """Ctrl-C only sets the event. Pressed again, it ends the process."""
    pressed = threading.Event()

    def note(number: int, _: FrameType | None) -> None:
        pressed.set()
        signal.signal(number, signal.SIG_DFL)

    with _handled_by(note, in_place_of=signal.SIG_DFL):
        yield pressed


@contextmanager
def put_off() -> Iterator[None]:
    """For a step that must clean up after itself."""
    with noted() as pressed:
        yield
    if pressed.is_set():
        signal.raise_signal(signal.SIGINT)

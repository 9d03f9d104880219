"""A line on the terminal that says what a long job is doing. It appears after a second, and leaves no trace."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_QUIET_S = 1.0


@contextmanager
def progress(title: str) -> Iterator[Callable[[str], None]]:
    """Gives the function to tell what the job is doing now."""
    start = time.monotonic()
    status = None
    with ExitStack() as stack:

        def show(doing: str) -> None:
            nonlocal status
            if time.monotonic() - start < _QUIET_S or not (sys.stderr and sys.stderr.isatty()):
                return
            from rich.console import Console
            from rich.text import Text

            if status is None:
                console = Console(stderr=True)
                status = stack.enter_context(console.status(""))
                console.show_cursor()  # Ctrl-C would leave it hidden.
            status.update(Text(f"{title}: {doing}"))

        yield show

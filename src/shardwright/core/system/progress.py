"""A line on the terminal that says what a long job is doing. It appears after a second, and leaves no trace."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_QUIET_S = 1.0


@contextmanager
def progress(title: str) -> Iterator[Callable[[str], None]]:
    start, shown = time.monotonic(), list[Any]()
    with ExitStack() as stack:

        def say(doing: str) -> None:
            if time.monotonic() - start >= _QUIET_S and sys.stderr and sys.stderr.isatty():
                from rich.console import Console
                from rich.text import Text

                if not shown:
                    console = Console(stderr=True)
                    shown.append(stack.enter_context(console.status("")))
                    console.show_cursor()  # Ctrl-C would leave it hidden.
                shown[0].update(Text(f"{title}: {doing}"))

        yield say

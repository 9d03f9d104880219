"""Places in a text, and errors that point at them.

Code that checks something raises `Invalid` and need not know where it is. A caller that knows the op turns that into
a `Diagnostic`, which shows the file, the line and the column.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Source

# A line with a constant can be megabytes long, so an error quotes only so many characters around its place.
_QUOTED_BEFORE = 80
_QUOTED_AFTER = 160


class Document(NamedTuple):
    """A file's text, or one chunk of it."""

    name: str
    text: str
    skipped: int = 0  # how many lines of the file come before `text`


@dataclass(frozen=True, slots=True, eq=False)
class Place:
    """A character of a document. It serves as an op's location: calling it gives the file and the line."""

    document: Document
    offset: int

    def __call__(self) -> Source:
        lines_before = self.document.skipped + self.document.text.count("\n", 0, self.offset)
        return Source(self.document.name, lines_before + 1)

    def describe(self, message: str) -> str:
        """Return `file:line:column: message`, and below it the line itself."""
        text = self.document.text
        line_start = text.rfind("\n", 0, self.offset) + 1
        column = self.offset - line_start + 1
        excerpt = text[max(line_start, self.offset - _QUOTED_BEFORE) : self.offset + _QUOTED_AFTER]
        line = excerpt.partition("\n")[0].strip()
        return f"{self()}:{column}: {message}\n    {line}"


class Invalid(ShardingError):
    """An error that does not know its place yet."""


class Diagnostic(ShardingError):
    """An error or a warning with its place."""

    def __init__(self, place: Place, message: str) -> None:
        super().__init__(place.describe(message))
        self.place = place
        self.message = message


def require(condition: object, message: str) -> None:
    """Raise `Invalid` unless the condition holds. Where the message is costly to make, use `if` and `raise`."""
    if not condition:
        raise Invalid(message)


def error_at(op: Op, message: str) -> ShardingError:
    """Return an error that points at `op`, if that was read from a text."""
    if isinstance(op.location, Place):
        return Diagnostic(op.location, message)
    return ShardingError(message)


@contextmanager
def errors_at(op: Op) -> Iterator[None]:
    """Give the name and the place of `op` to any error that has no place."""
    try:
        yield
    except Diagnostic:
        raise
    except ShardingError as error:
        raise error_at(op, f"{op.name}: {error}") from None

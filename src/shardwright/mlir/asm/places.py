"""Places in a text, and refusals that point at them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Source


class Document(NamedTuple):
    """`skipped` lines of the file come before `text`."""

    name: str
    text: str
    skipped: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Place:
    """An op's location."""

    document: Document
    offset: int

    def __call__(self) -> Source:
        name, text, skipped = self.document
        return Source(name, skipped + text.count("\n", 0, self.offset) + 1)

    def describe(self, message: str) -> str:
        text, offset = self.document.text, self.offset
        start = text.rfind("\n", 0, offset) + 1
        shown = text[max(start, offset - 80) : offset + 160].partition("\n")[0].strip()
        return f"{self()}:{offset - start + 1}: {message}\n    {shown}"


class Invalid(ShardingError):
    """A refusal that lacks only its place."""


class Diagnostic(ShardingError):
    def __init__(self, place: Place, message: str) -> None:
        super().__init__(place.describe(message))
        self.place, self.message = place, message


def need(condition: object, message: str) -> None:
    if not condition:
        raise Invalid(message)


def refusal(op: Op, message: str) -> ShardingError:
    return Diagnostic(op.location, message) if isinstance(op.location, Place) else ShardingError(message)


@contextmanager
def at(op: Op) -> Iterator[None]:
    """Give the place of `op` to a refusal that has none."""
    try:
        yield
    except Diagnostic:
        raise
    except ShardingError as error:
        raise refusal(op, f"{op.name}: {error}") from None

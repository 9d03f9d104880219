"""Plain text for terminals. What users wrote stays text: it is never read as markup or as a control code."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def printable(text: object) -> str:
    """With control characters escaped as Python would write them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Headings that end in ">" mark columns of numbers.

    >>> print(table(["op", "bytes>"], [("all_gather", 12)]))
    op          bytes
    all_gather     12
    """
    lines = [[heading.rstrip(">") for heading in headings]]
    lines += [list(map(printable, row)) for row in rows]
    columns = []
    for heading, cells in zip(headings, zip(*lines, strict=True), strict=True):
        width = max(map(len, cells))
        pad = str.rjust if heading.endswith(">") else str.ljust
        columns.append([pad(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))

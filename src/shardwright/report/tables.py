"""Plain text for terminals. What users wrote stays text: it is never read as markup or as a control code."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Headings that end in ">" mark columns of numbers.

    >>> print(table(["op", "bytes>"], [("all_gather", 12)]))
    op          bytes
    all_gather     12
    """
    lines = [[heading.rstrip(">") for heading in headings], *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pads = [str.rjust if heading.endswith(">") else str.ljust for heading in headings]
    return "\n".join("  ".join(p(c, w) for p, c, w in zip(pads, line, widths, strict=True)).rstrip() for line in lines)

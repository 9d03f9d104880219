"""Compare diagnostics with the `expected-error` comments of a text, as MLIR's --verify-diagnostics does.

A comment such as `// expected-error @+1 {{is not defined}}` gives a severity, a line and a part of the message. With
`expected-error-re`, whatever stands between further `{{` and `}}` is a regular expression.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from shardwright.mlir.asm.places import Diagnostic, Document, Place

_COMMENT = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)?"
    r" *(?:@(?P<where>[-+]\d{1,9}|above|below|unknown))?"
    r" *\{\{(?P<text>.*)\}\}"
)


class _Expectation(NamedTuple):
    place: Place  # of the comment
    severity: str
    lines: Collection[int]  # where the diagnostic may be, counted from 0 in the document's text
    text: str
    has_regexes: bool

    def pattern(self) -> re.Pattern[str]:
        if not self.has_regexes:
            return re.compile(re.escape(self.text))
        # Plain text and regular expressions take turns.
        parts = re.split(r"\{\{(.*?)\}\}", self.text)
        return re.compile("".join(f"(?:{part})" if i % 2 else re.escape(part) for i, part in enumerate(parts)))


def find_mismatches(document: Document, found: Sequence[tuple[str, Diagnostic]]) -> Iterator[Diagnostic]:
    """Yield an error for each comment that no diagnostic meets, and then for each diagnostic that none expects.

    `found` has each diagnostic with its severity.
    """
    unmatched = list(found)
    for expected in _find_expectations(document):
        try:
            pattern = expected.pattern()
        except re.error as error:
            yield Diagnostic(expected.place, f"this is no regular expression: {error}.")
            continue
        for severity, diagnostic in unmatched:
            line = diagnostic.place().line - document.skipped - 1
            if severity == expected.severity and line in expected.lines and pattern.search(diagnostic.message):
                unmatched.remove((severity, diagnostic))
                break
        else:
            yield Diagnostic(expected.place, f'the expected {expected.severity} "{expected.text}" was not produced.')
    for severity, diagnostic in unmatched:
        yield Diagnostic(diagnostic.place, f"unexpected {severity}: {diagnostic.message}")


def _find_expectations(document: Document) -> Iterator[_Expectation]:
    """We never emit notes, so comments that expect one are passed over."""
    lines = document.text.split("\n")
    line_start = 0
    for number, line in enumerate(lines):
        comment = _COMMENT.search(line)
        if comment and comment["severity"] != "note":
            yield _Expectation(
                place=Place(document, line_start + comment.start()),
                severity=comment["severity"],
                lines=_lines_meant(comment["where"], number, lines),
                text=comment["text"],
                has_regexes=bool(comment["regex"]),
            )
        line_start += len(line) + 1


def _lines_meant(where: str | None, own: int, lines: Sequence[str]) -> Collection[int]:
    """Return the lines that a comment on line `own` means by `@where`."""
    if where == "unknown":
        return range(len(lines))
    if where not in ("above", "below"):
        return [own + int(where or 0)]
    outwards = range(own + 1, len(lines)) if where == "below" else range(own - 1, -1, -1)
    for number in outwards:
        if not _COMMENT.search(lines[number]):
            return [number]
    return []

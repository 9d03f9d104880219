"""Compare diagnostics with the `expected-error` comments of a text, as MLIR's --verify-diagnostics does."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from shardwright.mlir.asm.places import Diagnostic, Document, Place

_EXPECTED = re.compile(
    r"expected-(error|warning|remark|note)(-re)? *(@(?:[-+]\d{1,9}|above|below|unknown))? *\{\{(.*)\}\}"
)


def mismatches(document: Document, found: Sequence[tuple[str, Diagnostic]]) -> Iterator[Diagnostic]:
    """`found` has the severity of each diagnostic. Notes are never emitted, so those expected are passed over."""
    left, lines, offset = list(found), document.text.split("\n"), 0
    plain = [i for i, line in enumerate(lines) if not _EXPECTED.search(line)]
    for i, line in enumerate(lines):
        if (expected := _EXPECTED.search(line)) and expected[1] != "note":
            severity, regular, where, text = expected.groups("")
            if where in ("@above", "@below"):
                near = [k for k in plain if k > i][:1] if where == "@below" else [k for k in plain if k < i][-1:]
            else:
                near = [i + int(where[1:] or 0)] if where != "@unknown" else list(range(len(lines)))
            parts = re.split(r"\{\{(.*?)\}\}", text) if regular else [text]
            place = Place(document, offset + expected.start())
            try:
                pattern = re.compile("".join(f"(?:{p})" if k % 2 else re.escape(p) for k, p in enumerate(parts)))
            except re.error as error:
                yield Diagnostic(place, f"this is no regular expression: {error}.")
                continue
            there = [d for d in left if d[0] == severity and d[1].place().line - document.skipped - 1 in near]
            if met := [d for d in there if pattern.search(d[1].message)]:
                left.remove(met[0])
            else:
                yield Diagnostic(place, f'the expected {severity} "{text}" was not produced.')
        offset += len(line) + 1
    yield from (Diagnostic(d.place, f"unexpected {severity}: {d.message}") for severity, d in left)

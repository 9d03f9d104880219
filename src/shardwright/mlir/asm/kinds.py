"""Kinds of attribute. An attribute of a known kind is a plain Python value in our IR, and has two spellings.

Its *inline* spelling is part of an op's custom form, as the `[0, 1]` of `grid_axes = [0, 1]`. Its *full* spelling is
that of a dictionary, and so of the generic form.

>>> axes = KINDS["i16s"]
>>> axes.show((0, 1)), axes.write((0, 1)), axes.read("array<i16: 0, 1>")
('[0, 1]', 'array<i16: 0, 1>', (0, 1))
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from shardwright.core.ir import Dense
from shardwright.core.ir.text import string_literal
from shardwright.mlir.asm.literals import format_type, parse_type
from shardwright.mlir.asm.places import Invalid
from shardwright.mlir.asm.tokens import Cursor, quote_if_needed, unquote

# MLIR's mark for an entry of a list that an operand gives. We have None there.
_MLIR_DYNAMIC = -(1 << 63)

Extents = tuple[int | None, ...]


class Kind(NamedTuple):
    """How one kind of attribute is read and written. A value that is read as None is the default, and is dropped."""

    parse: Callable[[Cursor], Any]  # from the inline spelling
    show: Callable[[Any], str]  # to the inline spelling
    read: Callable[[str], Any]  # from the full spelling
    write: Callable[[Any], str]  # to the full spelling
    starts: str = r"\["  # matches the first token of the inline spelling
    write_custom: Callable[[Any], str] | None = None  # replaces `write` inside a dictionary of the custom form


def attribute_kind(read: Callable[[str], object], write: Callable[[Any], str]) -> Kind:
    """Return a kind whose inline spelling is the full one."""
    return Kind(lambda cursor: read(cursor.parse_attribute()), write, read, write)


def format_list(values: Iterable[object]) -> str:
    """Return values between square brackets. A tuple among them is a list too."""
    entries = [format_list(value) if isinstance(value, tuple) else str(value) for value in values]
    return f"[{', '.join(entries)}]"


def _match(pattern: str, text: str, expected: str) -> re.Match[str]:
    match = re.fullmatch(pattern, text)
    if not match:
        raise Invalid(f"expected {expected}, but found {text[:60] or 'nothing'}.")
    return match


# Integers, and lists of them


def _integer_kind(type: str) -> Kind:
    return Kind(Cursor.parse_integer, str, _read_integer, lambda value: f"{value} : {type}")


def _read_integer(text: str) -> int:
    return int(_match(r"(-?\d{1,19})(?: ?: ?\w+)?", text, "an integer")[1])


def _array_kind(type: str) -> Kind:
    def write(values: Extents) -> str:
        entries = ", ".join(str(_MLIR_DYNAMIC if value is None else value) for value in values)
        return f"array<{type}: {entries}>" if values else f"array<{type}>"

    return Kind(_parse_row, format_list, _read_row, write)


def _parse_row(cursor: Cursor) -> tuple[int, ...]:
    return tuple(cursor.parse_list("[", cursor.parse_integer))


def _read_row(text: str) -> tuple[int, ...]:
    """Read `array<i64: 1, 2>`, `[1, 2]` or `[1 : i32, 2 : i32]`."""
    entries = _match(r"(?:array<i\d+:? ?|\[)([-\d, :i]*)[>\]]", text, "a list of integers")[1]
    return tuple(map(int, re.findall(r"(?<![i\d])-?\d{1,19}", entries)))


def rows_kind(full: str = "{}") -> Kind:
    """Return a kind for lists of lists of integers. `full` is the full spelling, with {} for the inline one."""
    return Kind(_parse_rows, format_list, _read_rows, lambda rows: full.format(format_list(rows)))


def _parse_rows(cursor: Cursor) -> tuple[tuple[int, ...], ...]:
    return tuple(cursor.parse_list("[", lambda: _parse_row(cursor)))


def _read_rows(text: str) -> tuple[tuple[int, ...], ...]:
    rows = _match(r"[^\[]*\[(.*)\]>?", text, "lists of integers")[1]
    return tuple(map(_read_row, re.findall(r"\[.*?\]", rows)))


def _parse_extents(cursor: Cursor) -> Extents:
    """Parse a shape such as `2x?x4`."""
    extent = r"(?:-?\d{1,18}|\?)"
    text = cursor.scan(rf"(?:{extent}(?:\s*x\s*{extent})*|\[\])?")
    return tuple(None if size == "?" else int(size) for size in re.findall(r"[-\d]+|\?", text))


def _show_extents(extents: Extents) -> str:
    return "x".join("?" if size is None else str(size) for size in extents)


def _read_extents(text: str) -> Extents:
    return tuple(None if size == _MLIR_DYNAMIC else size for size in _read_row(text))


# Enumerations and flags


def enum_kind(generic: str, words: str, custom: str = "{}") -> Kind:
    """Return a kind for an enumeration, whose value is one of `words`.

    `generic` is the full spelling and `custom` the inline one, each with {} for the word. If `generic` is an integer
    type instead, the full spelling is the word's number.
    """
    known = words.split()
    is_numbered = "{}" not in generic
    expected = f"one of {', '.join(known)}"

    def check(value: str) -> str:
        if value not in known:
            raise Invalid(f"expected {expected}, but found {value}.")
        return value

    def parse(cursor: Cursor) -> str:
        is_bracketed = cursor.accept("<")
        value = check(unquote(cursor.take()))
        if is_bracketed:
            cursor.require(">")
        return value

    def read(text: str) -> str:
        if not is_numbered:
            return check(_match(r".*?(\w+)>?", text, expected)[1])
        number = _match(r"(\d{1,2}) ?:.*", text, expected)[1]
        return check(known[int(number)] if int(number) < len(known) else number)

    def write(value: str) -> str:
        return f"{known.index(value)} : {generic}" if is_numbered else generic.format(value)

    return Kind(parse, custom.format, read, write, starts="|".join(["<", *known]))


def flags_kind(full: str) -> Kind:
    """Return a kind for flags such as `<nsw, nuw>`. Its value is the text between the brackets."""
    return Kind(_parse_flags, "<{}>".format, _read_flags, full.format)


def _parse_flags(cursor: Cursor) -> str | None:
    flags = cursor.parse_list("<", cursor.take)
    return _read_flags(f"<{', '.join(flags)}>")


def _read_flags(text: str) -> str | None:
    flags = _match(r"[^<]*<([\w, ]*)>", text, "flags between < and >")[1]
    return None if flags == "none" else flags


# Constants, affine maps and symbols


def _read_constant(text: str) -> Dense:
    if text in ("true", "false"):
        text += " : i1"
    pattern = r"(?s)(?P<value>.*?[>\d]|true|false|0x\w+|\d+\.) ?: ?(?P<type>[a-z!].*)"
    match = _match(pattern, text, "a constant with its type")
    return Dense(parse_type(match["type"]), match["value"], None)


def _write_constant(dense: Dense) -> str:
    return dense.text if dense.text in ("true", "false") else f"{dense.text} : {format_type(dense.type)}"


def _read_map(text: str) -> str:
    return _match(r"affine_map<(.*)>", text, "an affine map")[1]


def _write_map(map: str) -> str:
    return f"affine_map<{map}>"


def _read_maps(text: str) -> tuple[str, ...]:
    maps = _match(r"\[?(.*)", text, "affine maps")[1]
    return tuple(re.findall(r"affine_map<(.*?\) ?-> ?\(.*?)>", maps))


def _parse_symbol(cursor: Cursor) -> str:
    return _read_symbol(cursor.take())


def _read_symbol(text: str) -> str:
    return unquote(_match(r'@([\w$.]+|".*")', text, "a name that starts with @")[1])


def _write_symbol(name: str) -> str:
    return f"@{quote_if_needed(name)}"


# By the name that follows `$attribute:` in the notation of `syntax`. Each dialect adds its own.
KINDS: dict[str, Kind] = {
    "index": _integer_kind("index"),
    "i32": _integer_kind("i32"),
    "i64": _integer_kind("i64"),
    "i16s": _array_kind("i16"),
    "i32s": _array_kind("i32"),
    "i64s": _array_kind("i64"),
    "list": Kind(_parse_row, format_list, _read_row, format_list),
    "rows": rows_kind(),
    # A list such as `[0, %i]`, which has None for each operand.
    "mixed": _array_kind("i64")._replace(read=_read_extents),
    "extents": Kind(_parse_extents, _show_extents, _read_extents, _array_kind("i64").write),
    # A "symbol" refers to what a "name" defines.
    "symbol": Kind(_parse_symbol, _write_symbol, _read_symbol, _write_symbol, starts="@.*"),
    "name": Kind(_parse_symbol, _write_symbol, unquote, string_literal, starts="@.*"),
    "string": attribute_kind(unquote, string_literal),
    "unit": Kind(parse=lambda _: True, show=lambda _: "", read=lambda _: True, write=lambda _: ""),
    "text": attribute_kind(str, str),
    "typed": attribute_kind(_read_constant, _write_constant),
    "map": attribute_kind(_read_map, _write_map),
    "maps": attribute_kind(_read_maps, lambda maps: format_list(map(_write_map, maps))),
}

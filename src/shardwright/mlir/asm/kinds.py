"""Kinds of attribute. Each is a plain Python value in our IR, and has a custom and a generic spelling."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from shardwright.core.ir import Dense
from shardwright.core.ir.text import string_literal
from shardwright.mlir.asm.literals import spell, type_of
from shardwright.mlir.asm.places import Invalid, need

if TYPE_CHECKING:
    from shardwright.mlir.asm.tokens import Cursor

_UNKNOWN = -(1 << 63)  # MLIR's mark for an entry of a list that an operand gives. We have None there.


class Kind(NamedTuple):
    """`parse` and `show` are for the custom form, and `read` and `write` for the text of the attribute itself.

    `starts` matches the first token of the custom form. A value that is read as None is the default, and is dropped.
    """

    parse: Callable[[Cursor], Any]
    show: Callable[[Any], str]
    read: Callable[[str], Any]
    write: Callable[[Any], str]
    starts: str = r"\["
    custom: Callable[[Any], str] | None = None  # in place of `write`, inside a dictionary of the custom form


def _matched(pattern: str, text: str, expected: str) -> re.Match[str]:
    if not (found := re.fullmatch(pattern, text)):
        raise Invalid(f"expected {expected}, but found {text[:60] or 'nothing'}.")
    return found


def unquoted(text: str) -> str:
    if not text.startswith('"'):
        return text
    named = {b"n": b"\n", b"t": b"\t"}
    raw = re.sub(
        rb"\\([0-9a-fA-F]{2})|\\(.)",
        lambda m: bytes.fromhex(m[1].decode()) if m[1] else named.get(m[2], m[2]),
        text[1:-1].encode(),
    )
    return raw.decode(errors="replace")


def quoted(name: str) -> str:
    return name if re.fullmatch(r"[a-zA-Z_][\w$.]*", name, re.ASCII) else string_literal(name)


def listed(values: Iterable[Any]) -> str:
    return f"[{', '.join(listed(v) if isinstance(v, tuple) else str(v) for v in values)}]"


def _row(text: str) -> tuple[int, ...]:
    entries = _matched(r"(?:array<i\d+:? ?|\[)([-\d, :i]*)[>\]]", text, "a list of integers")[1]
    return tuple(map(int, re.findall(r"(?<![i\d])-?\d{1,19}", entries)))


def _rows(text: str) -> tuple[tuple[int, ...], ...]:
    rows = _matched(r"[^\[]*\[(.*)\]>?", text, "lists of integers")[1]
    return tuple(map(_row, re.findall(r"\[.*?\]", rows)))


def _parse_row(reader: Cursor) -> tuple[int, ...]:
    return tuple(reader.listed("[", reader.integer))


def _parse_rows(reader: Cursor) -> tuple[tuple[int, ...], ...]:
    return tuple(reader.listed("[", lambda: _parse_row(reader)))


def integer(type: str) -> Kind:
    def read(text: str) -> int:
        return int(_matched(r"(-?\d{1,19})(?: ?: ?\w+)?", text, "an integer")[1])

    return Kind(lambda reader: reader.integer(), str, read, lambda value: f"{value} : {type}")


def integers(type: str) -> Kind:
    def write(values: tuple[int | None, ...]) -> str:
        entries = ", ".join(str(_UNKNOWN if v is None else v) for v in values)
        return f"array<{type}: {entries}>" if values else f"array<{type}>"

    return Kind(_parse_row, listed, _row, write)


def rows(generic: str = "{}") -> Kind:
    return Kind(_parse_rows, listed, _rows, lambda value: generic.format(listed(value)))


def word(generic: str, words: str, custom: str = "{}") -> Kind:
    """One of `words`. If `generic` is an integer type, that form has the word's number."""
    known, numbered = words.split(), "{}" not in generic

    def checked(found: str) -> str:
        need(found in known, f"expected one of {', '.join(known)}, but found {found}.")
        return found

    def parse(reader: Cursor) -> str:
        angled = reader.accept("<")
        found = checked(unquoted(reader.take()))
        if angled:
            reader.require(">")
        return found

    def read(text: str) -> str:
        found = _matched(r".*?(\w+)>?" if not numbered else r"(\d{1,2}) ?:.*", text, f"one of {', '.join(known)}")[1]
        return checked(known[int(found)] if numbered and int(found) < len(known) else found)

    def write(value: str) -> str:
        return f"{known.index(value)} : {generic}" if numbered else generic.format(value)

    return Kind(parse, custom.format, read, write, "|".join(["<", *known]))


def flags(generic: str) -> Kind:
    def read(text: str) -> str | None:
        found = _matched(r"[^<]*<([\w, ]*)>", text, "flags between < and >")[1]
        return None if found == "none" else found

    return Kind(
        lambda reader: read(f"<{', '.join(reader.listed('<', reader.take))}>"), "<{}>".format, read, generic.format
    )


def _extents(text: str) -> tuple[int | None, ...]:
    return tuple(None if n == _UNKNOWN else n for n in _row(text))


def _parse_extents(reader: Cursor) -> tuple[int | None, ...]:
    found = re.findall(r"[-\d]+|\?", reader.scan(r"(?:(?:-?\d{1,18}|\?)(?:\s*x\s*(?:-?\d{1,18}|\?))*|\[\])?"))
    return tuple(None if n == "?" else int(n) for n in found)


def _typed(text: str) -> Dense:
    text = f"{text} : i1" if text in ("true", "false") else text
    value, type = _matched(
        r"(?s)(.*?[>\d]|true|false|0x\w+|\d+\.) ?: ?([a-z!].*)", text, "a constant with its type"
    ).groups()
    return Dense(type_of(type), value, None)


def _spell_typed(dense: Dense) -> str:
    return dense.text if dense.text in ("true", "false") else f"{dense.text} : {spell(dense.type)}"


def _maps(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"affine_map<(.*?\) ?-> ?\(.*?)>", _matched(r"\[?(.*)", text, "affine maps")[1]))


def attribute(read: Callable[[str], Any], write: Callable[[Any], str]) -> Kind:
    """A kind that both forms spell alike."""
    return Kind(lambda reader: read(reader.attribute()), write, read, write)


def _symbol(text: str) -> str:
    return unquoted(_matched(r'@([\w$.]+|".*")', text, "a name that starts with @")[1])


SYMBOL = Kind(
    lambda reader: _symbol(reader.take()), lambda v: f"@{quoted(v)}", _symbol, lambda v: f"@{quoted(v)}", "@.*"
)
KINDS = {
    **{type: integer(type) for type in ("index", "i32", "i64")},
    **{f"{type}s": integers(type) for type in ("i16", "i32", "i64")},
    "list": Kind(_parse_row, listed, _row, listed),
    "rows": rows(),
    "mixed": integers("i64")._replace(read=_extents),
    "extents": Kind(
        _parse_extents, lambda v: "x".join("?" if n is None else str(n) for n in v), _extents, integers("i64").write
    ),
    "symbol": SYMBOL,
    "name": SYMBOL._replace(read=unquoted, write=string_literal),
    "string": attribute(unquoted, string_literal),
    "unit": Kind(lambda _: True, lambda _: "", lambda _: True, lambda _: ""),
    "text": attribute(str, str),
    "typed": attribute(_typed, _spell_typed),
    "map": attribute(lambda text: _matched(r"affine_map<(.*)>", text, "an affine map")[1], "affine_map<{}>".format),
    "maps": attribute(_maps, lambda maps: listed(f"affine_map<{m}>" for m in maps)),
}

"""A cursor in MLIR's text, which reads tokens, lists, types and attributes.

xDSL checks a type or an attribute and finds where it ends. What we keep is its text, with aliases written out and
with uniform spacing, so that equal attributes are equal strings.

>>> Cursor(Document("", "{a = [1,2], b}")).parse_dictionary()
[('a', '[1, 2]'), ('b', '')]
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, TypeVar

from xdsl.context import Context
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Attribute
from xdsl.parser import AttrParser, ParserState
from xdsl.utils.lexer import Input
from xdsl.utils.mlir_lexer import MLIRLexer

from shardwright.core.ir import Type
from shardwright.core.ir.text import string_literal
from shardwright.mlir.asm.literals import parse_type
from shardwright.mlir.asm.places import Diagnostic, Document, Invalid, Place

T = TypeVar("T")

# Aliases that each name the one before twice would otherwise fill the memory.
MAX_ALIAS_GROWTH = 1 << 24
# A longer attribute is a constant's elements, which are not worth the time to respace or the memory to cache.
_MAX_RESPACED = 4096

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_BLANK = r"(?:\s|//[^\n]*)"
_TOKEN = re.compile(
    rf"{_BLANK}*+("
    r"[%#!^](?:\d+|[\w$.-]+)"  # a value, an alias or a block
    r"|@?[a-zA-Z_][\w$.]*"  # a word or a symbol
    rf"|@?{_STRING}"
    r"|->|\{-#"
    r"|-?\d\w*"
    r"|.|)",  # any other character, or the end of the text
    re.DOTALL,
)
_INTEGER = re.compile(r"-?(\d{1,19}|0x[0-9a-fA-F]{1,16})")
# Most types are like these, and a pattern reads them much faster than xDSL does.
_COMMON_TYPE = re.compile(r"(?:tensor|vector|memref)<(?:[\d?]+x)*(?:[if](?:16|32|64)|index|i8|i1)>|(?:[if]32|index)\b")
_ALIAS_OR_BLANKS = re.compile(rf"(?P<string>{_STRING})|(?P<alias>[#!][\w$]+)(?![\w$.<])|{_BLANK}++")
_SPACING = re.compile(rf"(?P<kept>{_STRING}|[<>=]=)| ?(?P<separator>[,=]) ?|(?<=[<(\[]) | (?=[>)\]])")
_ESCAPE = re.compile(rb"\\(?P<hex>[0-9a-fA-F]{2})|\\(?P<letter>.)")
_DENSE_ELEMENTS = re.compile(r"<[^<>]*>")
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}


class Signature(NamedTuple):
    """A function type: `(inputs) -> results`."""

    inputs: tuple[Type, ...]
    results: tuple[Type, ...]


def quote_if_needed(name: str) -> str:
    """Return a name as it is written: bare if it is an identifier, and else as a string literal."""
    return name if re.fullmatch(r"[a-zA-Z_][\w$.]*", name, re.ASCII) else string_literal(name)


def unquote(text: str) -> str:
    """Return what a string literal says. A bare name stays as it is."""
    if not text.startswith('"'):
        return text
    return _ESCAPE.sub(_unescape, text[1:-1].encode()).decode(errors="replace")


def _unescape(match: re.Match[bytes]) -> bytes:
    if match["hex"]:
        return bytes.fromhex(match["hex"].decode())
    return {b"n": b"\n", b"t": b"\t"}.get(match["letter"], match["letter"])


@lru_cache(maxsize=4096)
def _respace(text: str) -> str:
    """Put a space after each comma and around each `=`, and none just inside brackets."""
    separators = {",": ", ", "=": " = ", None: ""}
    return _SPACING.sub(lambda match: match["kept"] or separators[match["separator"]], text)


class _Lexer(MLIRLexer):
    # xDSL's own takes exponential time on a string that is not closed.
    _unescaped_characters_regex = re.compile(r'"(?:[^"\\\n\v\f]|\\["nt\\]|\\[0-9a-fA-F]{2})*+"')


class _AttributeParser(AttrParser):
    def _parse_builtin_dense_attr(self) -> UnitAttr:  # type: ignore[override]
        """Skip a constant: xDSL would write out every element of a repeated one."""
        elements = _DENSE_ELEMENTS.match(self.lexer.input.content, self.pos)
        if not elements:
            self.raise_error("expected the constant's elements between < and >")
        self._resume_from(elements.end())
        self.parse_punctuation(":")
        self.parse_type()
        return UnitAttr()

    _parse_builtin_dense_resource_attr = _parse_builtin_dense_attr  # type: ignore[assignment]


class Cursor:
    """`peek` is the next token, which is empty at the end of the text. It lies from `pos` to `end`."""

    peek: str
    pos: int
    end: int

    def __init__(self, document: Document) -> None:
        self.document = document
        self.text = document.text
        self._aliases: dict[str, str] = {}
        lexer = _Lexer(Input(document.text, document.name))
        self._xdsl = _AttributeParser(ParserState(lexer), Context(allow_unregistered=True))
        self.seek(0)

    def seek(self, position: int) -> None:
        """Go to the first token at or after `position`."""
        match = _TOKEN.match(self.text, position)
        assert match
        self.peek = match[1]
        self.pos, self.end = match.span(1)

    def take(self) -> str:
        """Return the next token, and move past it."""
        token = self.peek
        if not token:
            raise self.unexpected("more")
        self.seek(self.end)
        return token

    def accept(self, token: str) -> bool:
        """Move past `token` if it comes next, and return whether it did."""
        if self.peek != token:
            return False
        self.seek(self.end)
        return True

    def require(self, token: str) -> None:
        """Move past `token`, which must come next."""
        if self.peek != token:
            raise self.unexpected(f"'{token}'")
        self.seek(self.end)

    def scan(self, pattern: str) -> str:
        """Return the text that matches here, and move past it. This is for what is not made of tokens."""
        match = re.compile(pattern).match(self.text, self.pos)
        if not match:
            raise self.unexpected("a well-formed attribute")
        self.seek(match.end())
        return match[0]

    def place(self) -> Place:
        return Place(self.document, self.pos)

    def unexpected(self, wanted: str) -> Diagnostic:
        """Return the error that the next token is not what is `wanted`."""
        found = f"'{self.peek[:40]}'" if self.peek else "the end of the text"
        return Diagnostic(self.place(), f"expected {wanted}, but found {found}.")

    def parse_integer(self) -> int:
        if not _INTEGER.fullmatch(self.peek):
            raise self.unexpected("an integer")
        base = 16 if "x" in self.peek else 10
        return int(self.take(), base)

    def parse_separated(self, parse_item: Callable[[], T]) -> list[T]:
        """Parse one or more items with commas between them."""
        items = [parse_item()]
        while self.accept(","):
            items.append(parse_item())
        return items

    def parse_list(self, opener: str, parse_item: Callable[[], T]) -> list[T]:
        """Parse any number of items between the bracket `opener` and its match."""
        closer = _CLOSERS[opener]
        self.require(opener)
        items = [] if self.peek == closer else self.parse_separated(parse_item)
        self.require(closer)
        return items

    def parse_type(self) -> Type:
        if common := _COMMON_TYPE.match(self.text, self.pos):
            self.seek(common.end())
            return parse_type(common[0])
        text = self._parse_with_xdsl(AttrParser.parse_type)
        return parse_type(text.replace("!mesh.", "!shard."))

    def parse_types(self) -> list[Type]:
        """Parse a list of types, in parentheses or not."""
        if self.peek == "(":
            return self.parse_list("(", self.parse_type)
        return self.parse_separated(self.parse_type)

    def parse_signature(self) -> Signature:
        inputs = self.parse_list("(", self.parse_type)
        self.require("->")
        results = self.parse_list("(", self.parse_type) if self.peek == "(" else [self.parse_type()]
        return Signature(tuple(inputs), tuple(results))

    def parse_attribute(self, alias: str = "") -> str:
        """Return the text of an attribute or a type. From here on, `alias` stands for it."""
        return self._parse_with_xdsl(AttrParser.parse_attribute, alias)

    def _parse_with_xdsl(self, parse: Callable[[AttrParser], Attribute], alias: str = "") -> str:
        start = self.pos
        self._xdsl._resume_from(start)
        attribute = parse(self._xdsl)
        self.seek(self._xdsl.pos)
        written = self.text[start : self.pos]
        text = _ALIAS_OR_BLANKS.sub(self._expand, written).strip()
        if len(text) - len(written) >= MAX_ALIAS_GROWTH:
            raise Invalid(f"aliases add more than {MAX_ALIAS_GROWTH:,} characters. Use fewer.")
        if alias:
            self._xdsl.attribute_aliases[alias] = attribute
            self._aliases[alias] = text
        return _respace(text) if len(text) < _MAX_RESPACED else text

    def _expand(self, match: re.Match[str]) -> str:
        """Write out an alias, keep a string, and turn blanks and comments into one space."""
        if alias := match["alias"]:
            return self._aliases.get(alias, alias)
        return match["string"] or " "

    def parse_dictionary(self) -> list[tuple[str, str]]:
        """Return each key and the text of its attribute, if a dictionary comes next. A unit attribute has no text."""
        return self.parse_list("{", self._parse_entry) if self.peek == "{" else []

    def _parse_entry(self) -> tuple[str, str]:
        key = unquote(self.take())
        if not self.accept("="):
            return key, ""
        if self.peek.isupper() and self.peek.isidentifier():
            # TOSA writes its enumerations as bare words.
            enumeration = "resize_mode" if key == "mode" else key
            return key, f"#tosa.{enumeration}<{self.take()}>"
        return key, self.parse_attribute()

    def skip_location(self) -> None:
        """Move past a `loc(...)`, if one comes next."""
        if not self.accept("loc"):
            return
        self.require("(")
        depth = 1
        while depth:
            token = self.take()
            if token == "(":
                depth += 1
            elif token == ")":
                depth -= 1

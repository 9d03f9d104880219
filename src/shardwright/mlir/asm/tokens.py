"""A cursor in MLIR's text. xDSL reads its types and attributes, which come back as text without aliases."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from xdsl.context import Context
from xdsl.dialects.builtin import UnitAttr
from xdsl.parser import AttrParser, ParserState
from xdsl.utils.lexer import Input
from xdsl.utils.mlir_lexer import MLIRLexer

from shardwright.core.ir import Type
from shardwright.mlir.asm.kinds import unquoted
from shardwright.mlir.asm.literals import type_of
from shardwright.mlir.asm.places import Diagnostic, Document, Place, need

T = TypeVar("T")
MAX_ALIAS = 1 << 24
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}
_PLAIN_TYPE = re.compile(r"(?:tensor|vector|memref)<(?:[\d?]+x)*(?:[if](?:16|32|64)|index|i8|i1)>|(?:[if]32|index)\b")
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_UNTIDY = re.compile(rf"({_STRING})|([#!][\w$]+)(?![\w$.<])|(?:\s|//[^\n]*)++")
_SPACING = re.compile(rf"({_STRING}|[<>=]=)| ?([,=]) ?|(?<=[<(\[]) | (?=[>)\]])")
_TOKEN = re.compile(
    rf"(?:\s|//[^\n]*)*+([%#!^](?:\d+|[\w$.-]+)|@?[a-zA-Z_][\w$.]*|@?{_STRING}|->|\{{-#|-?\d\w*|.|)", re.DOTALL
)
_ELEMENTS = re.compile(r"<[^<>]*>")


class _Lexer(MLIRLexer):
    # xDSL's own takes exponential time on a string that is not closed.
    _unescaped_characters_regex = re.compile(r'"(?:[^"\\\n\v\f]|\\["nt\\]|\\[0-9a-fA-F]{2})*+"')


class _Attributes(AttrParser):
    def _parse_builtin_dense_attr(self) -> Any:
        """Only skipped here: xDSL would write out every element of a repeated one."""
        if not (found := _ELEMENTS.match(self.lexer.input.content, self.pos)):
            self.raise_error("expected the constant's elements between < and >")
        self._resume_from(found.end())
        self.parse_punctuation(":")
        self.parse_type()
        return UnitAttr()

    _parse_builtin_dense_resource_attr = _parse_builtin_dense_attr


class Cursor:
    """`peek` is the next token, and starts at `pos`."""

    def __init__(self, document: Document) -> None:
        lexer = _Lexer(Input(document.text, document.name))
        self.xdsl = _Attributes(ParserState(lexer), Context(allow_unregistered=True))
        self.document, self.text, self.aliases = document, document.text, dict[str, str]()
        self.seek(0)

    def seek(self, position: int) -> None:
        found: Any = _TOKEN.match(self.text, position)
        self.peek: str = found[1]
        self.pos, self.end = found.span(1)

    def take(self) -> str:
        if not (token := self.peek):
            raise self.unexpected("more")
        self.seek(self.end)
        return token

    def accept(self, text: str) -> bool:
        if found := self.peek == text:
            self.seek(self.end)
        return found

    def require(self, text: str) -> None:
        if self.peek != text:
            raise self.unexpected(f"'{text}'")
        self.seek(self.end)

    def unexpected(self, wanted: str) -> Diagnostic:
        found = f"'{self.peek[:40]}'" if self.peek else "the end of the text"
        return Diagnostic(Place(self.document, self.pos), f"expected {wanted}, but found {found}.")

    def scan(self, pattern: str) -> str:
        """Text that is not made of tokens."""
        if not (found := re.compile(pattern).match(self.text, self.pos)):
            raise self.unexpected("a well-formed attribute")
        self.seek(found.end())
        return found[0]

    def integer(self) -> int:
        if not re.fullmatch(r"-?(\d{1,19}|0x[0-9a-fA-F]{1,16})", self.peek):
            raise self.unexpected("an integer")
        base = 16 if "x" in self.peek else 10
        return int(self.take(), base)

    def several(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def listed(self, opener: str, item: Callable[[], T]) -> list[T]:
        self.require(opener)
        items = [] if self.peek == _CLOSERS[opener] else self.several(item)
        self.require(_CLOSERS[opener])
        return items

    def attribute(self, alias: str = "", parse: Callable[[AttrParser], Any] = AttrParser.parse_attribute) -> str:
        def tidy(found: re.Match[str]) -> str:
            return found[1] or (self.aliases.get(found[2], found[2]) if found[2] else " ")

        start = self.pos
        self.xdsl._resume_from(start)
        value = parse(self.xdsl)
        self.seek(self.xdsl.pos)
        text = _UNTIDY.sub(tidy, self.text[start : self.pos]).strip()
        need(len(text) - (self.pos - start) < MAX_ALIAS, f"aliases add more than {MAX_ALIAS:,} characters. Use fewer.")
        if alias:
            self.xdsl.attribute_aliases[alias], self.aliases[alias] = value, text
        return _spaced(text) if len(text) < 4096 else text

    def type(self) -> Type:
        if plain := _PLAIN_TYPE.match(self.text, self.pos):
            self.seek(plain.end())
            return type_of(plain[0])
        return type_of(self.attribute(parse=AttrParser.parse_type).replace("!mesh.", "!shard."))

    def types(self) -> list[Type]:
        return self.listed("(", self.type) if self.peek == "(" else self.several(self.type)

    def signature(self) -> tuple[list[Type], list[Type]]:
        inputs = self.listed("(", self.type)
        self.require("->")
        return inputs, self.listed("(", self.type) if self.peek == "(" else [self.type()]

    def dictionary(self) -> list[tuple[str, str]]:
        def entry() -> tuple[str, str]:
            key = unquoted(self.take())
            if not self.accept("="):
                return key, ""
            # TOSA writes its enumerations as bare words.
            return key, f"#tosa.{'resize_' * (key == 'mode')}{key}<{self.take()}>" if _is_word(
                self.peek
            ) else self.attribute()

        return self.listed("{", entry) if self.peek == "{" else []

    def location(self) -> None:
        if self.accept("loc"):
            self.require("(")
            depth = 1
            while depth:
                depth += {"(": 1, ")": -1}.get(self.take(), 0)


def _is_word(token: str) -> bool:
    return token.isupper() and token.isidentifier()


@lru_cache(maxsize=4096)
def _spaced(text: str) -> str:
    return _SPACING.sub(lambda m: m[1] or {",": ", ", "=": " = ", None: ""}[m[2]], text)

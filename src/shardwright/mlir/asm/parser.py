"""Read MLIR's text into our IR. Each op's `Syntax` says in which order its parts come.

An attribute that the op does not declare stays text, with aliases written out. Locations in the text are dropped.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import count, repeat

from xdsl.utils.exceptions import DiagnosticException, ParseError

from shardwright.core.errors import suggestion
from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.ir.program import MAX_NESTING
from shardwright.mlir.asm.kinds import KINDS, unquoted
from shardwright.mlir.asm.literals import spell
from shardwright.mlir.asm.places import Diagnostic, Document, Invalid, Place, need
from shardwright.mlir.asm.syntax import OUTS, PIECES, SYNTAX, Element, Parts, Syntax
from shardwright.mlir.asm.tokens import Cursor

RESOURCES = "sw.resources"


class Reader(Cursor):
    def __init__(self, document: Document) -> None:
        super().__init__(document)
        self.values: dict[str, Sequence[Value]] = {}
        self.defined: list[str] = []
        self.dialects: set[str] = set()
        self.depth = 0

    def attributes(self, syntax: Syntax | None, parts: Parts) -> None:
        names = {shown: name for name, shown in syntax.renamed.items()} if syntax else {}
        for key, text in self.dictionary():
            key = names.get(key, key)
            need(not key.startswith("sw."), f"the attribute {key} is ours. Give it another prefix.")
            kind = KINDS["i32s"] if key == "operandSegmentSizes" and syntax else syntax and syntax.kinds.get(key)
            if (value := kind.read(text) if kind else text) is not None and key != "linalg.memoized_indexing_maps":
                parts.attrs[key] = value

    def operand(self) -> Value:
        if not (name := self.peek).startswith("%"):
            raise self.unexpected("an operand")
        if name not in self.values:
            raise Diagnostic(Place(self.document, self.pos), f"{name} is not defined here. Define it before its use.")
        self.take()
        number = int(self.take()[1:]) if self.peek[:1] == "#" and self.peek[1:].isdecimal() else 0
        if number >= len(self.values[name]):
            raise Invalid(f"{name} has no result {number}. Count from 0.")
        return self.values[name][number]

    def name(self) -> str:
        if not self.peek.startswith("%"):
            raise self.unexpected("a name that starts with %")
        return self.take()

    def argument(self) -> tuple[str, Value]:
        name = self.name()
        self.require(":")
        value = Value(self.type())
        self.location()
        return name, value

    def define(self, name: str, values: Sequence[Value]) -> None:
        if name in self.values:
            raise Invalid(f"{name} is defined twice. Give one another name.")
        self.values[name] = values
        self.defined.append(name)

    def region(self, args: list[tuple[str, Value]] | None, terminator: str, generic: bool = False) -> Region | None:
        """None for one that has no block. The operands of a last op named `terminator` become its returns."""
        self.require("{")
        if args is None and self.accept("}"):
            return Region((), (), ()) if terminator in ("", "scf.yield") and not generic else None
        need(self.depth < MAX_NESTING, f"regions nest more than {MAX_NESTING} deep. Flatten the program.")
        outer, ops, self.depth = len(self.defined), [], self.depth + 1
        if self.peek.startswith("^") and self.take():
            args = self.listed("(", self.argument) if self.peek == "(" else args
            self.require(":")
        for name, value in args or ():
            self.define(name, [value])
        while not self.accept("}"):
            need(not self.peek.startswith("^"), "a region has several blocks. Use scf.if and scf.for for control flow.")
            ops.append(self.op())
        for name in self.defined[outer:]:
            del self.values[name]
        del self.defined[outer:]
        self.depth -= 1
        ends = bool(ops) and ops[-1].name == terminator
        need(ends or terminator in ("", "scf.yield"), f"a region does not end in {terminator}. Add that.")
        returns = ops.pop().operands if ends else ()
        need(all(op.name != terminator for op in ops), f"{terminator} must be the last op of its region.")
        return Region(tuple(value for _, value in args or ()), tuple(ops), returns)

    def _result(self) -> tuple[str, int]:
        return self.name(), self.integer() if self.accept(":") else 1

    def op(self) -> Op:
        place, bound = Place(self.document, self.pos), []
        try:
            if self.peek.startswith("%"):
                bound = self.several(self._result)
                self.require("=")
            place = Place(self.document, self.pos)
            op = self._generic(place) if self.peek.startswith('"') else self._custom(place)
            self.location()
            if bound and sum(n for _, n in bound) != len(op.results):
                raise Invalid(f"{op.name} has {len(op.results)} results here. Give each one name.")
            start = 0
            for name, number in bound:
                self.define(name, op.results[start : (start := start + number)])
        except Invalid as error:
            raise Diagnostic(place, str(error)) from None
        return op

    def _custom(self, place: Place) -> Op:
        if not self.peek[:1].isalpha():
            raise self.unexpected("an op")
        name, parts = self.take(), Parts()
        syntax = SYNTAX.get(name) or SYNTAX.get(f"func.{name}") or SYNTAX.get(f"builtin.{name}")
        if not syntax:
            raise Invalid(
                f"the custom form of {name} is not known. Write it in generic form, as mlir-opt "
                f"--mlir-print-op-generic does.{suggestion(name, SYNTAX)}"
            )
        self.dialects.add(name.partition(".")[0])
        self.elements(syntax, syntax.elements, parts)
        operands = tuple([v for key in syntax.groups for v in parts.groups.get(key, ())])
        if "outs" in syntax.groups:
            parts.attrs[OUTS] = len(parts.groups.get("outs", ()))
        if syntax.infer and not parts.types:
            parts.types = syntax.infer(Op(syntax.name, operands, (), tuple(parts.attrs.items())))
        return self._made(syntax, operands, parts.types, parts, place)

    def _generic(self, place: Place) -> Op:
        name, parts = unquoted(self.take()), Parts()
        syntax, operands = SYNTAX.get(name), self.listed("(", self.operand)
        need(self.peek != "[", "a region has several blocks. Use scf.if and scf.for for control flow.")
        self.dialects.add(name.partition(".")[0])
        if self.accept("<"):
            self.attributes(syntax, parts)
            self.require(">")
        if self.peek == "(":
            endings = map(syntax.ending, count()) if syntax else repeat("")
            regions = self.listed("(", lambda: self.region(None, next(endings), bool(syntax)))
            parts.regions = [region for region in regions if region and not (syntax and syntax.completed)]
        self.attributes(syntax, parts)
        self.require(":")
        inputs, types = self.signature()
        self.agree(operands, inputs)
        if not syntax:
            return Op(
                name, tuple(operands), tuple(map(Value, types)), tuple(parts.attrs.items()), tuple(parts.regions), place
            )
        if syntax.updated:
            syntax.updated(parts)
        sizes = parts.attrs.pop("operandSegmentSizes", ())
        if "outs" in syntax.groups:
            parts.attrs[OUTS] = sizes[-1] if sizes else len(operands) // 2 if name == "linalg.reduce" else 1
        syntax.split(op := self._made(syntax, tuple(operands), types, parts, place))
        return op

    def _made(
        self, syntax: Syntax, operands: tuple[Value, ...], types: Sequence[Type], parts: Parts, place: Place
    ) -> Op:
        attrs = tuple(
            [(k, v) for k, v in parts.attrs.items() if v != () or k in syntax.required or k not in syntax.inline]
        )
        op = Op(syntax.name, operands, tuple(map(Value, types)), attrs, tuple(parts.regions), place)
        for name in syntax.required:
            if name not in parts.attrs:
                raise Invalid(f"{op.name} lacks its attribute {syntax.renamed.get(name, name)}. Add it.")
        if syntax.results not in (None, len(types)):
            raise Invalid(f"{op.name} has {syntax.results} results, not {len(types)}.")
        return op

    def agree(self, values: Sequence[Value], types: Sequence[Type]) -> None:
        if len(values) != len(types):
            raise Invalid(f"there are {len(values)} operands and {len(types)} types. Give one type each.")
        for value, type in zip(values, types, strict=True):
            if value.type != type:
                raise Invalid(f"an operand is written as {spell(type)}, but was defined as {spell(value.type)}.")

    def elements(self, syntax: Syntax, elements: Sequence[Element], parts: Parts) -> None:
        for role, name, _, inner in elements:
            if role == "literal":
                self.require(name)
            elif role == "optional":
                if self._starts(syntax, inner[0]):
                    self.elements(syntax, inner, parts)
            elif role == "operands":
                many = syntax.groups[name] == "many"
                parts.groups[name] = (
                    [self.operand()] if not many else self.several(self.operand) if self.peek[:1] == "%" else []
                )
            elif role == "types" and name == "=":
                parts.types = self.types() if syntax.results != 1 or self.peek == "(" else [self.type()]
            elif role == "types":
                values = [v for key in (syntax.groups if name == "*" else [name]) for v in parts.groups.get(key, ())]
                self.agree(values, [self.type() for i, _ in enumerate(values) if not i or not self.require(",")])  # type: ignore[func-returns-value]
            elif role == "{}" or (role == "<{}>" and self.accept("<")):
                self.attributes(syntax, parts)
                if role != "{}":
                    self.require(">")
            elif role == "attribute":
                if (value := syntax.kinds[name].parse(self)) is not None:
                    parts.attrs[name] = value
            elif role == "mixed":
                entries = self.listed("[", lambda: self.operand() if self.peek[:1] == "%" else self.integer())
                parts.groups[name] = [entry for entry in entries if isinstance(entry, Value)]
                parts.attrs[name] = tuple(None if isinstance(entry, Value) else entry for entry in entries)
            elif role == "T->T":
                inputs, parts.types = self.signature()
                self.agree([v for key in syntax.groups for v in parts.groups.get(key, ())], inputs)
            elif role == "R":
                region, parts.args = self.region(parts.args, syntax.ending(len(parts.regions))), None
                parts.regions += [region] if region else []
            elif role == "piece":
                PIECES[name].parse(self, parts)

    def _starts(self, syntax: Syntax, first: Element) -> bool:
        if first.role == "literal":
            return self.peek == first.name
        if first.role in ("attribute", "mixed"):
            return bool(re.fullmatch(syntax.kinds[first.name].starts, self.peek))
        return self.peek[:1] == ("%" if first.role == "operands" else "{")

    def module(self) -> Op:
        ops, resources = [], tuple[tuple[str, str], ...]()
        while name := self.peek:
            if name == "{-#":
                resources = ((RESOURCES, self.scan(r"(?s).*?#-\}")),)
            elif name[0] in "#!":
                self.take()
                self.require("=")
                self.location() if self.peek == "loc" else self.attribute(name)
            else:
                ops.append(self.op())
        if len(ops) == 1 and ops[0].name == "builtin.module":
            return Op(ops[0].name, (), (), ops[0].attrs + resources, ops[0].regions, ops[0].location)
        return Op("builtin.module", (), (), resources, (Region((), tuple(ops), ()),), Place(self.document, 0))


def parse(document: Document) -> tuple[Op, set[str]]:
    """The module, and the prefixes that its ops have in the text."""
    reader = None
    try:
        reader = Reader(document)
        return reader.module(), reader.dialects
    except ParseError as error:
        raise Diagnostic(Place(document, error.span.start), f"{error.msg[:200].rstrip('.')}.") from None
    except Diagnostic:
        raise
    except RecursionError:
        raise Diagnostic(
            Place(document, reader.pos if reader else 0), "brackets nest too deeply. Flatten them."
        ) from None
    except (ValueError, ArithmeticError, NotImplementedError, DiagnosticException) as error:
        cause = (
            str(error)[:200] if isinstance(error, Invalid) else f"this attribute or type is not valid: {error!s:.200}"
        )
        raise Diagnostic(Place(document, reader.pos if reader else 0), cause) from None

"""Read MLIR's text into our IR. Each op's `Syntax` says in which order its parts come.

An attribute that the op does not declare stays text, with aliases written out. Locations in the text are dropped: an
op's location is its own place. Whatever is wrong with a text, the error is a `Diagnostic`.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.utils.exceptions import DiagnosticException, ParseError

from shardwright.core.errors import suggestion
from shardwright.core.ir import Attrs, Op, Region, Type, Value
from shardwright.core.ir.program import MAX_NESTING
from shardwright.mlir.asm.kinds import KINDS
from shardwright.mlir.asm.literals import format_type
from shardwright.mlir.asm.places import Diagnostic, Document, Invalid, Place, require
from shardwright.mlir.asm.syntax import (
    OUTS,
    PIECES,
    PRIVATE_PREFIX,
    RESOURCES,
    SEGMENT_SIZES,
    SYNTAX,
    Argument,
    Element,
    Parts,
    Syntax,
)
from shardwright.mlir.asm.tokens import Cursor, unquote

_SEVERAL_BLOCKS = "a region has several blocks. Use scf.if and scf.for for control flow."
# A region that should end in one of these may also just end.
_OPTIONAL_TERMINATORS = ("", "scf.yield")
# MLIR's cache of a named op's maps, which follow from the rest of the op.
_MEMOIZED_MAPS = "linalg.memoized_indexing_maps"


class Parsed(NamedTuple):
    module: Op
    dialects: set[str]  # the prefixes that its ops have in the text


class _ResultName(NamedTuple):
    """`%name`, or `%name:size` for several results."""

    name: str
    size: int


def parse(document: Document) -> Parsed:
    """Parse a text without verifying it. Its ops are put into a module, unless it is one."""
    reader = None
    try:
        reader = Reader(document)
        return Parsed(reader.parse_module(), reader.dialects)
    except Diagnostic:
        raise
    except ParseError as error:
        raise Diagnostic(Place(document, error.span.start), f"{error.msg[:200].rstrip('.')}.") from None
    except RecursionError:
        message = "brackets nest too deeply. Flatten them."
    except Invalid as error:
        message = str(error)[:200]
    except (ValueError, ArithmeticError, NotImplementedError, DiagnosticException) as error:
        message = f"this attribute or type is not valid: {error!s:.200}"
    raise Diagnostic(Place(document, reader.pos if reader else 0), message)


class Reader(Cursor):
    """A cursor that also reads ops and regions, and knows which values are in scope."""

    def __init__(self, document: Document) -> None:
        super().__init__(document)
        self.dialects: set[str] = set()
        # In the order of their definition, so a region's own come last. `%0#1` is the second value of "%0".
        self._values: dict[str, Sequence[Value]] = {}
        self._depth = 0

    def parse_module(self) -> Op:
        ops = []
        resources: Attrs = ()
        while self.peek:
            if self.peek == "{-#":
                resources = ((RESOURCES, self.scan(r"(?s).*?#-\}")),)
            elif self.peek.startswith(("#", "!")):
                self._parse_alias()
            else:
                ops.append(self._parse_op())
        if len(ops) == 1 and ops[0].name == "builtin.module":
            (module,) = ops
            return Op(module.name, (), (), module.attrs + resources, module.regions, module.location)
        return Op("builtin.module", (), (), resources, (Region((), tuple(ops), ()),), Place(self.document, 0))

    def _parse_alias(self) -> None:
        alias = self.take()
        self.require("=")
        if self.peek == "loc":
            self.skip_location()
        else:
            self.parse_attribute(alias)

    # Values

    def parse_value_name(self) -> str:
        if not self.peek.startswith("%"):
            raise self.unexpected("a name that starts with %")
        return self.take()

    def parse_argument(self) -> Argument:
        name = self.parse_value_name()
        self.require(":")
        value = Value(self.parse_type())
        self.skip_location()
        return Argument(name, value)

    def parse_operand(self) -> Value:
        name = self.peek
        if not name.startswith("%"):
            raise self.unexpected("an operand")
        if name not in self._values:
            raise Diagnostic(self.place(), f"{name} is not defined here. Define it before its use.")
        self.take()
        values = self._values[name]
        has_number = self.peek.startswith("#") and self.peek[1:].isdecimal()
        number = int(self.take()[1:]) if has_number else 0
        if number >= len(values):
            raise Invalid(f"{name} has no result {number}. Count from 0.")
        return values[number]

    def _define(self, name: str, values: Sequence[Value]) -> None:
        if name in self._values:
            raise Invalid(f"{name} is defined twice. Give one another name.")
        self._values[name] = values

    # Regions

    def parse_region(self, args: list[Argument] | None, terminator: str, is_generic: bool = False) -> Region | None:
        """Parse a region, or return None for one that has no block.

        `args` are its arguments if the op has named them already. The operands of a last op named `terminator` become
        its returns.
        """
        self.require("{")
        if args is None and self.accept("}"):
            has_implicit_block = terminator in _OPTIONAL_TERMINATORS and not is_generic
            return Region((), (), ()) if has_implicit_block else None
        if self._depth >= MAX_NESTING:
            raise Invalid(f"regions nest more than {MAX_NESTING} deep. Flatten the program.")
        if self.peek.startswith("^"):
            self.take()
            if self.peek == "(":
                args = self.parse_list("(", self.parse_argument)
            self.require(":")
        args = args or []
        ops = self._parse_block(args)

        returns: tuple[Value, ...] = ()
        if ops and ops[-1].name == terminator:
            returns = ops.pop().operands
        elif terminator not in _OPTIONAL_TERMINATORS:
            raise Invalid(f"a region does not end in {terminator}. Add that.")
        if any(op.name == terminator for op in ops):
            raise Invalid(f"{terminator} must be the last op of its region.")
        return Region(tuple(arg.value for arg in args), tuple(ops), returns)

    def _parse_block(self, args: Sequence[Argument]) -> list[Op]:
        """Parse ops up to the closing brace, and then forget the names that the block has defined."""
        names_outside = len(self._values)
        self._depth += 1
        for arg in args:
            self._define(arg.name, [arg.value])
        ops = []
        while not self.accept("}"):
            if self.peek.startswith("^"):
                raise Invalid(_SEVERAL_BLOCKS)
            ops.append(self._parse_op())
        while len(self._values) > names_outside:
            self._values.popitem()
        self._depth -= 1
        return ops

    # Ops

    def _parse_op(self) -> Op:
        start = self.pos
        names = []
        try:
            if self.peek.startswith("%"):
                names = self.parse_separated(self._parse_result_name)
                self.require("=")
                start = self.pos
            place = Place(self.document, start)
            op = self._parse_generic_op(place) if self.peek.startswith('"') else self._parse_custom_op(place)
            self.skip_location()
            if names:
                self._define_results(op, names)
        except Invalid as error:
            raise Diagnostic(Place(self.document, start), str(error)) from None
        return op

    def _parse_result_name(self) -> _ResultName:
        name = self.parse_value_name()
        return _ResultName(name, self.parse_integer() if self.accept(":") else 1)

    def _define_results(self, op: Op, names: Sequence[_ResultName]) -> None:
        if sum([name.size for name in names]) != len(op.results):
            raise Invalid(f"{op.name} has {len(op.results)} results here. Give each one name.")
        start = 0
        for name, size in names:
            self._define(name, op.results[start : start + size])
            start += size

    def _parse_custom_op(self, place: Place) -> Op:
        if not self.peek[:1].isalpha():
            raise self.unexpected("an op")
        name = self.take()
        syntax = SYNTAX.get(name) or SYNTAX.get(f"func.{name}") or SYNTAX.get(f"builtin.{name}")
        if not syntax:
            raise Invalid(
                f"the custom form of {name} is not known. Write it in generic form, as mlir-opt "
                f"--mlir-print-op-generic does.{suggestion(name, SYNTAX)}"
            )
        self.dialects.add(name.partition(".")[0])
        parts = Parts()
        self.parse_elements(syntax, syntax.elements, parts)
        operands = tuple(parts.operands(syntax.groups))
        if "outs" in syntax.groups:
            parts.attrs[OUTS] = len(parts.groups.get("outs", ()))
        if syntax.infer and not parts.types:
            parts.types = syntax.infer(Op(syntax.name, operands, (), tuple(parts.attrs.items())))
        return _make_op(syntax, operands, parts, place)

    def _parse_generic_op(self, place: Place) -> Op:
        """Parse `"name"(operands) <{properties}> (regions) {attributes} : signature`."""
        name = unquote(self.take())
        syntax = SYNTAX.get(name)
        operands = tuple(self.parse_list("(", self.parse_operand))
        require(self.peek != "[", _SEVERAL_BLOCKS)
        self.dialects.add(name.partition(".")[0])
        parts = Parts()
        self._parse_properties(syntax, parts)
        if self.peek == "(":
            parts.regions = self._parse_generic_regions(syntax)
        self.parse_attributes(syntax, parts)
        self.require(":")
        parts.types = self._parse_signature_of(operands)
        if syntax:
            return _make_op_from_generic(syntax, operands, parts, place)
        results = tuple(map(Value, parts.types))
        return Op(name, operands, results, tuple(parts.attrs.items()), tuple(parts.regions), place)

    def _parse_signature_of(self, operands: Sequence[Value]) -> Sequence[Type]:
        """Parse the signature of an op with these operands, and return the types of its results."""
        signature = self.parse_signature()
        _check_written_types(operands, signature.inputs)
        return signature.results

    def _parse_generic_regions(self, syntax: Syntax | None) -> list[Region]:
        numbers = itertools.count()

        def parse_next() -> Region | None:
            if not syntax:
                return self.parse_region(None, "")
            return self.parse_region(None, syntax.terminator_of(next(numbers)), is_generic=True)

        regions = self.parse_list("(", parse_next)
        if syntax and syntax.to_generic:
            return []  # The region follows from the op's name, and the printer makes it again.
        return [region for region in regions if region]

    def parse_attributes(self, syntax: Syntax | None, parts: Parts) -> None:
        """Add a dictionary's attributes to `parts`, if one comes next."""
        for key, text in self.parse_dictionary():
            kind = None
            if syntax:
                key = syntax.ir_names.get(key, key)
                kind = KINDS["i32s"] if key == SEGMENT_SIZES else syntax.kinds.get(key)
            if key.startswith(PRIVATE_PREFIX):
                raise Invalid(f"the attribute {key} is ours. Give it another prefix.")
            value = kind.read(text) if kind else text
            if value is not None and key != _MEMOIZED_MAPS:
                parts.attrs[key] = value

    def _parse_properties(self, syntax: Syntax | None, parts: Parts) -> None:
        if self.accept("<"):
            self.parse_attributes(syntax, parts)
            self.require(">")

    # The custom form, element by element

    def parse_elements(self, syntax: Syntax, elements: Sequence[Element], parts: Parts) -> None:
        """Parse some elements of `syntax` into `parts`."""
        for role, name, _, inner in elements:
            match role:
                case "literal":
                    self.require(name)
                case "optional":
                    if self._comes_next(syntax, inner[0]):
                        self.parse_elements(syntax, inner, parts)
                case "operands":
                    parts.groups[name] = self._parse_group(syntax, name)
                case "operand types":
                    self._parse_operand_types(parts.operands(syntax.groups if name == "*" else [name]))
                case "result types":
                    parts.types = self._parse_result_types(syntax)
                case "dictionary" if self.peek == "{":
                    self.parse_attributes(syntax, parts)
                case "signature":
                    parts.types = self._parse_signature_of(parts.operands(syntax.groups))
                case "attribute":
                    self._parse_inline_attribute(syntax, name, parts)
                case "mixed":
                    self._parse_mixed(name, parts)
                case "properties":
                    self._parse_properties(syntax, parts)
                case "region":
                    self._parse_next_region(syntax, parts)
                case "piece":
                    PIECES[name].parse(self, parts)

    def _comes_next(self, syntax: Syntax, element: Element) -> bool:
        if element.role == "literal":
            return self.peek == element.name
        if element.role in ("attribute", "mixed"):
            return bool(re.fullmatch(syntax.kinds[element.name].starts, self.peek))
        return self.peek.startswith("%" if element.role == "operands" else "{")

    def _parse_group(self, syntax: Syntax, name: str) -> list[Value]:
        if syntax.groups[name] != "many":
            return [self.parse_operand()]
        return self.parse_separated(self.parse_operand) if self.peek.startswith("%") else []

    def _parse_operand_types(self, operands: Sequence[Value]) -> None:
        types: list[Type] = []
        for _ in operands:
            if types:
                self.require(",")
            types.append(self.parse_type())
        _check_written_types(operands, types)

    def _parse_result_types(self, syntax: Syntax) -> list[Type]:
        # After the type of an op's only result, a comma belongs to what follows.
        if syntax.results == 1 and self.peek != "(":
            return [self.parse_type()]
        return self.parse_types()

    def _parse_inline_attribute(self, syntax: Syntax, name: str, parts: Parts) -> None:
        value = syntax.kinds[name].parse(self)
        if value is not None:
            parts.attrs[name] = value

    def _parse_mixed(self, name: str, parts: Parts) -> None:
        def parse_entry() -> Value | int:
            return self.parse_operand() if self.peek.startswith("%") else self.parse_integer()

        entries = self.parse_list("[", parse_entry)
        parts.groups[name] = [entry for entry in entries if isinstance(entry, Value)]
        parts.attrs[name] = tuple(None if isinstance(entry, Value) else entry for entry in entries)

    def _parse_next_region(self, syntax: Syntax, parts: Parts) -> None:
        region = self.parse_region(parts.args, syntax.terminator_of(len(parts.regions)))
        parts.args = None
        if region:
            parts.regions.append(region)


def _check_written_types(operands: Sequence[Value], types: Sequence[Type]) -> None:
    if len(operands) != len(types):
        raise Invalid(f"there are {len(operands)} operands and {len(types)} types. Give one type each.")
    for operand, type in zip(operands, types, strict=True):
        if operand.type != type:
            raise Invalid(
                f"an operand is written as {format_type(type)}, but was defined as {format_type(operand.type)}."
            )


def _make_op(syntax: Syntax, operands: tuple[Value, ...], parts: Parts, place: Place) -> Op:
    for name in syntax.required:
        if name not in parts.attrs:
            raise Invalid(f"{syntax.name} lacks its attribute {syntax.renamed.get(name, name)}. Add it.")
    if syntax.results not in (None, len(parts.types)):
        raise Invalid(f"{syntax.name} has {syntax.results} results, not {len(parts.types)}.")
    attrs = []
    for name, value in parts.attrs.items():
        # An optional list that is empty means the same as none.
        is_default = value == () and name in syntax.inline and name not in syntax.required
        if not is_default:
            attrs.append((name, value))
    return Op(syntax.name, operands, tuple(map(Value, parts.types)), tuple(attrs), tuple(parts.regions), place)


def _make_op_from_generic(syntax: Syntax, operands: tuple[Value, ...], parts: Parts, place: Place) -> Op:
    """Make the same op as the custom form would give."""
    if syntax.upgrade:
        syntax.upgrade(parts)
    sizes = parts.attrs.pop(SEGMENT_SIZES, ())
    if "outs" in syntax.groups:
        if sizes:
            parts.attrs[OUTS] = sizes[-1]
        else:
            parts.attrs[OUTS] = len(operands) // 2 if syntax.name == "linalg.reduce" else 1
    op = _make_op(syntax, operands, parts, place)
    syntax.split(op)  # This refuses operands that do not fit the op's groups.
    return op

"""Write our IR as MLIR's text, in custom or generic form. An op without a `Syntax` is always generic.

Attributes whose names start with `PRIVATE_PREFIX` are left out.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.ir.text import string_literal
from shardwright.mlir.asm.kinds import KINDS, format_list
from shardwright.mlir.asm.literals import format_type
from shardwright.mlir.asm.syntax import (
    CUSTOM,
    PIECES,
    PRIVATE_PREFIX,
    RESOURCES,
    SEGMENT_SIZES,
    SYNTAX,
    Element,
    Role,
    Syntax,
    fill_dynamic,
)
from shardwright.mlir.asm.tokens import quote_if_needed

_SHORT_NAMES = {"builtin.module": "module", "func.return": "return"}
# Our IR leaves out a region without a block, such as an absent else. The generic form shows it.
_GENERIC_REGION_COUNTS = {"func.func": 1, "scf.if": 2}
# Their custom form leaves out an `scf.yield` of nothing.
_IMPLICIT_YIELD = ("scf.for", "scf.if")


def format_module(module: Op, generic: bool, spelling: Mapping[str, str]) -> str:
    """Return a module's text. `spelling` gives another name, and so another `Syntax`, to some ops."""
    text = Writer(generic, spelling).format_op(module) + "\n"
    if resources := module.attr(RESOURCES):
        text += f"{resources}\n"
    return text


def format_types(values: Iterable[Value]) -> str:
    return ", ".join([format_type(value.type) for value in values])


def format_result_types(types: Sequence[Type]) -> str:
    """Return what follows an arrow. A single type needs no parentheses, unless it is a function's."""
    text = ", ".join(map(format_type, types))
    return text if len(types) == 1 and not text.startswith("(") else f"({text})"


def format_dictionary(entries: Iterable[tuple[str, str]]) -> str:
    """Return keys and the texts of their attributes between braces, or nothing if there are none."""
    shown = [f"{quote_if_needed(key)} = {text}" if text else quote_if_needed(key) for key, text in sorted(entries)]
    return "{" + ", ".join(shown) + "}" if shown else ""


def _format_signature(op: Op) -> str:
    return f"({format_types(op.operands)}) -> {format_result_types([result.type for result in op.results])}"


@dataclass(slots=True)
class _CustomOp:
    """An op whose custom form is being written."""

    op: Op
    syntax: Syntax
    groups: Mapping[str, Sequence[Value]]
    regions_written: int = 0


class Writer:
    """Gives each value its name, and each op its text."""

    def __init__(self, generic: bool, spelling: Mapping[str, str]) -> None:
        self.names: dict[Value, str] = {}
        self._generic = generic
        self._spelling = spelling
        self._indent = ""
        self._next_result = 0
        self._next_argument = 0
        self._declared: Region | None = None  # the region whose arguments the op has named already

    def format_operands(self, values: Iterable[Value]) -> str:
        return ", ".join([self.names[value] for value in values])

    def format_mixed(self, entries: Iterable[int | None], operands: Iterable[Value]) -> str:
        """Return a list such as `[0, %i]`, with the next operand in place of each None."""
        return format_list(fill_dynamic(entries, [self.names[operand] for operand in operands]))

    def declare_arguments(self, region: Region) -> list[str]:
        """Name a region's arguments, and return each as `%name: type`. The region will not show them again."""
        self._declared = region
        for arg in region.args:
            self.names[arg] = f"%arg{self._next_argument}"
            self._next_argument += 1
        return [f"{self.names[arg]}: {format_type(arg.type)}" for arg in region.args]

    def _declare_results(self, op: Op) -> str:
        """Name the results of an op, and return what stands before its name."""
        if not op.results:
            return ""
        name = f"%{self._next_result}"
        self._next_result += 1
        if len(op.results) == 1:
            self.names[op.results[0]] = name
            return f"{name} = "
        for number, result in enumerate(op.results):
            self.names[result] = f"{name}#{number}"
        return f"{name}:{len(op.results)} = "

    def format_region(self, op: Op, number: int, syntax: Syntax | None) -> str:
        region = op.regions[number]
        terminator = syntax.terminator_of(number) if syntax else ""
        outer = self._indent
        lines = ["{"]
        if region is not self._declared:
            if region.args:
                lines.append(f"{outer}^bb0({', '.join(self.declare_arguments(region))}):")
            elif self._generic and not terminator and not region.ops:
                lines.append(f"{outer}^bb0:")  # Without a label, the region would have no block.
        self._declared = None

        self._indent = outer + "  "
        lines += map(self.format_op, region.ops)
        is_implicit = op.name in _IMPLICIT_YIELD and not region.returns and not self._generic
        if terminator and not is_implicit:
            lines.append(self.format_op(Op(terminator, region.returns, ())))
        self._indent = outer
        lines.append(outer + "}")
        return "\n".join(lines)

    def format_op(self, op: Op) -> str:
        name = self._spelling.get(op.name, op.name)
        if name.endswith(".func") and not self._generic:
            self._next_result = 0
            self._next_argument = 0
        head = self._indent + self._declare_results(op)
        syntax = SYNTAX.get(name)
        if not syntax or not syntax.text or (self._generic and not op.attr(CUSTOM)):
            return head + self._format_generic(op, name, syntax)
        custom = _CustomOp(op, syntax, syntax.split(op))
        return head + _SHORT_NAMES.get(name, name) + self._format_elements(custom, syntax.elements)

    def format_attributes(self, op: Op, syntax: Syntax | None, keys: Iterable[str]) -> list[tuple[str, str]]:
        """Return the entries of a dictionary for those attributes of `op`."""
        attrs = dict(op.attrs)
        entries = []
        for key in keys:
            if key.startswith(PRIVATE_PREFIX):
                continue
            kind = syntax.kinds.get(key) if syntax else None
            if not kind:
                text = str(attrs[key])
            elif kind.write_custom and not self._generic:
                text = kind.write_custom(attrs[key])
            else:
                text = kind.write(attrs[key])
            entries.append((syntax.renamed.get(key, key) if syntax else key, text))
        return entries

    # The generic form

    def _format_generic(self, op: Op, name: str, syntax: Syntax | None) -> str:
        """Return `"name"(operands) <{properties}> (regions) {attributes} : signature`."""
        if syntax and syntax.to_generic:
            op = syntax.to_generic(op)
        property_keys = []
        other_keys = []
        for key, _ in op.attrs:
            if syntax and key in syntax.kinds and key not in syntax.not_properties:
                property_keys.append(key)
            else:
                other_keys.append(key)

        text = f"{string_literal(name)}({self.format_operands(op.operands)})"
        if syntax and (properties := self._format_properties(op, syntax, property_keys)):
            text += f" <{properties}>"
        if op.regions or name in _GENERIC_REGION_COUNTS:
            regions = [self.format_region(op, number, syntax) for number in range(len(op.regions))]
            while len(regions) < _GENERIC_REGION_COUNTS.get(name, 0):
                regions.append("{\n" + self._indent + "}")
            text += f" ({', '.join(regions)})"
        if others := format_dictionary(self.format_attributes(op, syntax, other_keys)):
            text += f" {others}"
        return f"{text} : {_format_signature(op)}"

    def _format_properties(self, op: Op, syntax: Syntax, keys: Sequence[str]) -> str:
        entries = self.format_attributes(op, syntax, keys)
        if syntax.segments:
            groups = syntax.split(op)
            sizes = tuple(len(groups.get(name, ())) for name in syntax.segments.split())
            entries.append((SEGMENT_SIZES, KINDS["i32s"].write(sizes)))
        return format_dictionary(entries)

    # The custom form, element by element

    def _format_elements(self, custom: _CustomOp, elements: Sequence[Element]) -> str:
        text = ""
        for role, name, space, inner in elements:
            if role == "literal":
                text += space + name
            elif role == "optional":
                if self._is_present(custom, inner):
                    text += self._format_elements(custom, inner)
            elif shown := self._format_element(custom, role, name):
                if role == "result types" and text.endswith("->") and _needs_parentheses(custom.op):
                    shown = f"({shown})"
                text += space + shown
        return text

    def _format_element(self, custom: _CustomOp, role: Role, name: str) -> str:
        op = custom.op
        match role:
            case "operands":
                return self.format_operands(custom.groups[name])
            case "operand types":
                return format_types(op.operands if name == "*" else custom.groups[name])
            case "result types":
                return format_types(op.results)
            case "dictionary":
                return self._format_remaining(custom, as_properties=False)
            case "signature":
                return _format_signature(op)
            case "attribute":
                return custom.syntax.kinds[name].show(op.attr(name))
            case "mixed":
                return self.format_mixed(op.attr(name), custom.groups[name])
            case "properties":
                properties = self._format_remaining(custom, as_properties=True)
                return f"<{properties}>" if properties else ""
            case "region":
                text = self.format_region(op, custom.regions_written, custom.syntax)
                custom.regions_written += 1
                return text
            case _:
                return PIECES[name].show(self, op)

    def _format_remaining(self, custom: _CustomOp, as_properties: bool) -> str:
        """Return a dictionary of the attributes that no other element shows.

        Where the syntax has `<{}>`, those that the op declares are properties, and stand apart from the rest.
        """
        syntax = custom.syntax
        keys = [key for key, _ in custom.op.attrs if key not in syntax.inline and key not in syntax.hidden]
        if syntax.has_properties:
            keys = [key for key in keys if (key in syntax.kinds) == as_properties]
        return format_dictionary(self.format_attributes(custom.op, syntax, keys)) if keys else ""

    def _is_present(self, custom: _CustomOp, optional: Sequence[Element]) -> bool:
        """Return whether the op has the first thing in a `?( ... )?` that it could lack."""
        op = custom.op
        for role, name, _, _ in optional:
            match role:
                case "literal":
                    continue
                case "attribute" | "mixed":
                    return op.attr(name) not in (None, ())
                case "operands" | "operand types":
                    return bool(custom.groups[name])
                case "result types":
                    return bool(op.results)
                case "region":
                    return custom.regions_written < len(op.regions)
                case "dictionary":
                    return bool(self._format_remaining(custom, as_properties=False))
        return False


def _needs_parentheses(op: Op) -> bool:
    """Return whether its result types have parentheses after an arrow. MLIR always writes those of `scf.if`."""
    return len(op.results) > 1 or op.name == "scf.if"

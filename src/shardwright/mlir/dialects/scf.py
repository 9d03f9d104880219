"""Loops and branches: their spelling, their verifiers, and which of their values stand for each other.

A *carry* is a value that one trip of a loop hands to the next. The operands of `scf.for` are its lower bound, its upper
bound, its step, and then the first value of each carry.
"""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.core.ir import Op, Value
from shardwright.core.ir.types import bits
from shardwright.mlir.asm.literals import I1, INDEX, format_type
from shardwright.mlir.asm.parser import Reader
from shardwright.mlir.asm.places import require
from shardwright.mlir.asm.printer import Writer, format_types
from shardwright.mlir.asm.syntax import PIECES, Argument, Parts, Piece, Scope, define
from shardwright.mlir.dialects.checks import expect_types
from shardwright.mlir.dialects.control import ATTRIBUTES, RETURN

SCF_OPS = ("scf.for", "scf.if", "scf.while")
UNSIGNED_LOOP = "unsignedCmp"  # the attribute of `scf.for unsigned`


def linked_values(op: Op) -> list[tuple[Value, ...]]:
    """Return each group of values that hand one thing on.

    For a carry of `scf.for`, those are the result, the body's argument, what the body yields, and the first value.
    """
    if op.name == "scf.for":
        (body,) = op.regions
        _, *carries = body.args
        return list(zip(op.results, carries, body.returns, op.operands[3:], strict=True))
    if op.name == "scf.if":
        return list(zip(op.results, *(region.returns for region in op.regions), strict=True))
    if op.name == "scf.while":
        test, body = op.regions
        _, *passed = test.returns
        out_of_test = zip(op.results, body.args, passed, strict=True)
        into_test = zip(test.args, body.returns, op.operands, strict=True)
        return [*out_of_test, *into_test]
    return []


def loop_bounds(op: Op, numbers: Sequence[int]) -> list[int]:
    """Return the bounds and the step of an `scf.for` as it reads them, given their signed values."""
    if not op.attr(UNSIGNED_LOOP):
        return list(numbers)
    modulus = 1 << bits(op.operands[0].dtype)
    return [number % modulus for number in numbers]


# The heads of loops


def _parse_carries(reader: Reader, parts: Parts) -> list[Argument]:
    """Parse `(%name = %first, ...)` if it comes next. Add the operands to `parts`, and return the arguments."""

    def parse_carry() -> Argument:
        name = reader.parse_value_name()
        reader.require("=")
        first = reader.parse_operand()
        parts.groups.setdefault("inputs", []).append(first)
        return Argument(name, Value(first.type))

    return reader.parse_list("(", parse_carry) if reader.peek == "(" else []


def _show_carries(writer: Writer, args: Sequence[Value], firsts: Sequence[Value]) -> str:
    pairs = [f"{writer.names[arg]} = {writer.names[first]}" for arg, first in zip(args, firsts, strict=True)]
    return f"({', '.join(pairs)})" if pairs else ""


def _parse_while(reader: Reader, parts: Parts) -> None:
    parts.args = _parse_carries(reader, parts)


def _show_while(writer: Writer, op: Op) -> str:
    test = op.regions[0]
    writer.declare_arguments(test)
    return _show_carries(writer, test.args, op.operands)


def _parse_for(reader: Reader, parts: Parts) -> None:
    counter = reader.parse_value_name()
    parts.groups["inputs"] = []
    for word in ("=", "to", "step"):
        reader.require(word)
        parts.groups["inputs"].append(reader.parse_operand())
    carries = _parse_carries(reader, parts) if reader.accept("iter_args") else []
    if carries:
        reader.require("->")
        parts.types = reader.parse_types()
    counter_type = reader.parse_type() if reader.accept(":") else INDEX
    parts.args = [Argument(counter, Value(counter_type)), *carries]


def _show_for(writer: Writer, op: Op) -> str:
    body = op.regions[0]
    writer.declare_arguments(body)
    counter, *carries = body.args
    low, high, step, *firsts = op.operands
    names = writer.names
    text = f"{names[counter]} = {names[low]} to {names[high]} step {names[step]}"
    if op.results:
        text += f" iter_args{_show_carries(writer, carries, firsts)} -> ({format_types(op.results)})"
    if counter.type != INDEX:
        text += f" : {format_type(counter.type)}"
    return text


# Verifiers


def _verify_for(op: Op, _: Scope) -> None:
    require(len(op.operands) >= 3 and len(op.regions) == 1, "it needs two bounds, a step and one region.")
    low, high, step, *firsts = op.operands
    (body,) = op.regions
    counter = low.type
    carries = [value.type for value in firsts]
    require(not counter.kind and counter.dtype.startswith("i"), "its bounds must be integers or of type index.")
    expect_types("its bounds and step", [low, high, step], [counter] * 3)
    expect_types("its region's arguments", body.args, [counter, *carries])
    expect_types("the values that it yields", body.returns, carries)
    expect_types("its results", op.results, carries)


def _verify_if(op: Op, _: Scope) -> None:
    expect_types("its operands", op.operands, [I1])
    fewest_regions = 2 if op.results else 1
    require(fewest_regions <= len(op.regions) <= 2, "it needs a region, and with results an else too.")
    for region in op.regions:
        expect_types("its regions' arguments", region.args, ())
        expect_types("the values that it yields", region.returns, [value.type for value in op.results])


def _verify_while(op: Op, _: Scope) -> None:
    require(len(op.regions) == 2, "it needs two regions: a test and a body.")
    test, body = op.regions
    carries = [value.type for value in op.operands]
    passed = [value.type for value in op.results]
    expect_types("its first region's arguments", test.args, carries)
    expect_types("the operands of scf.condition", test.returns, [I1, *passed])
    expect_types("its second region's arguments", body.args, passed)
    expect_types("the values that it yields", body.returns, carries)


# Definitions

PIECES["for"] = Piece(_parse_for, _show_for)
PIECES["while"] = Piece(_parse_while, _show_while)

define("scf", "yield", RETURN, results=0)
define("scf", "condition", f"~( %condition ) {RETURN}", results=0)
define(
    "scf",
    "for",
    "?( unsigned $unsignedCmp:unit )? <for> R {}",
    more="%inputs*",
    results=None,
    terminator="scf.yield",
    verify=_verify_for,
)
define(
    "scf", "if", "%condition ?( -> T(=) )? R ?( else R )? {}", results=None, terminator="scf.yield", verify=_verify_if
)
define(
    "scf",
    "while",
    f"<while> : T->T R do R {ATTRIBUTES}",
    more="%inputs*",
    results=None,
    terminator="scf.condition scf.yield",
    verify=_verify_while,
)

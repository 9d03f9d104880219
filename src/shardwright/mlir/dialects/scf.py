"""Loops and branches: their spelling, their verifier, and which values stand for each other in them."""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.core.ir import Op, Type, Value
from shardwright.mlir.asm.literals import INDEX, spell
from shardwright.mlir.asm.parser import Reader
from shardwright.mlir.asm.places import need
from shardwright.mlir.asm.printer import Writer, types
from shardwright.mlir.asm.syntax import PIECES, Parts, Piece, Scope, define
from shardwright.mlir.dialects.control import RETURN, same_types

SCF = ("scf.for", "scf.if", "scf.while")
_TRUTH = Type.scalar("i1")


def flows(op: Op) -> list[tuple[Value, ...]]:
    """Each group of values that hand one thing on, such as a loop's result, its carry, the next one and the first."""
    if op.name == "scf.for":
        return list(zip(op.results, op.regions[0].args[1:], op.regions[0].returns, op.operands[3:], strict=True))
    if op.name == "scf.if":
        return list(zip(op.results, *(region.returns for region in op.regions), strict=True))
    if op.name == "scf.while":
        test, body = op.regions
        passed = zip(op.results, body.args, test.returns[1:], strict=True)
        return [*passed, *zip(test.args, body.returns, op.operands, strict=True)]
    return []


def _parse_carries(reader: Reader, parts: Parts) -> None:
    def carried() -> tuple[str, Value]:
        name = reader.name()
        reader.require("=")
        return name, reader.operand()

    carries = reader.listed("(", carried) if reader.peek == "(" else []
    parts.groups["inputs"] = parts.groups.get("inputs", []) + [init for _, init in carries]
    parts.args = [(name, Value(init.type)) for name, init in carries]


def _carries(writer: Writer, args: Sequence[Value], inits: Sequence[Value]) -> str:
    pairs = ", ".join(f"{writer.names[arg]} = {writer.names[init]}" for arg, init in zip(args, inits, strict=True))
    return pairs and f"({pairs})"


def _show_while(writer: Writer, op: Op) -> str:
    writer.declare(op.regions[0])
    return _carries(writer, op.regions[0].args, op.operands)


def _parse_for(reader: Reader, parts: Parts) -> None:
    counter, parts.groups["inputs"] = reader.name(), []
    for word in ("=", "to", "step"):
        reader.require(word)
        parts.groups["inputs"].append(reader.operand())
    if reader.accept("iter_args"):
        _parse_carries(reader, parts)
    if parts.args:
        reader.require("->")
        parts.types = reader.types()
    parts.args = [(counter, Value(reader.type() if reader.accept(":") else INDEX)), *(parts.args or ())]


def _show_for(writer: Writer, op: Op) -> str:
    writer.declare(body := op.regions[0])
    text = "{} = {} to {} step {}".format(*(writer.names[v] for v in (body.args[0], *op.operands[:3])))
    if op.results:
        text += f" iter_args{_carries(writer, body.args[1:], op.operands[3:])} -> ({types(op.results)})"
    return text + ("" if body.args[0].type == INDEX else f" : {spell(body.args[0].type)}")


def _verify_for(op: Op, _: Scope) -> None:
    need(len(op.operands) >= 3 and len(op.regions) == 1, "it needs two bounds, a step and one region.")
    counter, carries = op.operands[0].type, [v.type for v in op.operands[3:]]
    need(not counter.kind and counter.dtype.startswith("i"), "its bounds must be integers or of type index.")
    same_types("its bounds and step", op.operands[:3], [counter] * 3)
    same_types("its region's arguments", op.regions[0].args, [counter, *carries])
    same_types("the values that it yields", op.regions[0].returns, carries)
    same_types("its results", op.results, carries)


def _verify_if(op: Op, _: Scope) -> None:
    same_types("its operands", op.operands, [_TRUTH])
    need(len(op.regions) in ((2,) if op.results else (1, 2)), "it needs a region, and with results an else too.")
    for region in op.regions:
        same_types("its regions' arguments", region.args, ())
        same_types("the values that it yields", region.returns, [v.type for v in op.results])


def _verify_while(op: Op, _: Scope) -> None:
    need(len(op.regions) == 2, "it needs two regions: a test and a body.")
    (test, body), carries, passed = op.regions, [v.type for v in op.operands], [v.type for v in op.results]
    same_types("its first region's arguments", test.args, carries)
    same_types("the operands of scf.condition", test.returns, [_TRUTH, *passed])
    same_types("its second region's arguments", body.args, passed)
    same_types("the values that it yields", body.returns, carries)


PIECES |= {"for": Piece(_parse_for, _show_for), "while": Piece(_parse_carries, _show_while)}
_YIELDS = {"results": None, "terminator": "scf.yield"}
define("scf", "yield", RETURN, results=0)
define("scf", "condition", "~( %condition ) {} ?( %values* : T(values) )?", results=0)
define("scf", "for", "?( unsigned $unsignedCmp:unit )? <for> R {}", more="%inputs*", verify=_verify_for, **_YIELDS)
define("scf", "if", "%condition ?( -> T(=) )? R ?( else R )? {}", verify=_verify_if, **_YIELDS)
define(
    "scf",
    "while",
    "<while> : T->T R do R ?( attributes {} )?",
    more="%inputs*",
    results=None,
    terminator="scf.condition scf.yield",
    verify=_verify_while,
)

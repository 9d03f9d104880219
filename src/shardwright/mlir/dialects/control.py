"""Modules, functions and calls."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardwright.core.ir import Attrs, Op, Type, Value
from shardwright.mlir.asm.kinds import KINDS, Kind, attribute, listed
from shardwright.mlir.asm.literals import spell
from shardwright.mlir.asm.parser import Reader
from shardwright.mlir.asm.places import Document, need, refusal
from shardwright.mlir.asm.printer import Writer, arrow, dictionary
from shardwright.mlir.asm.syntax import PIECES, Parts, Piece, Scope, define


class Signature(NamedTuple):
    inputs: tuple[Type, ...]
    results: tuple[Type, ...]


def symbols(module: Op) -> dict[str, Op]:
    found: dict[str, Op] = {}
    for op in module.regions[0].ops:
        if (name := op.attr("sym_name")) is not None and found.setdefault(name, op) is not op:
            raise refusal(op, f"@{name} is defined twice. Give one another name.")
    return found


def same_types(what: str, values: Iterable[Value], types: Iterable[Type]) -> None:
    given, wanted = [value.type for value in values], list(types)
    if given != wanted:
        need(False, f"{what} must be ({', '.join(map(spell, wanted))}), but are ({', '.join(map(spell, given))}).")


def _reader(text: str) -> Reader:
    return Reader(Document("", text))


def _read_dictionaries(text: str) -> tuple[Attrs, ...]:
    reader = _reader(text)
    return tuple(reader.listed("[", lambda: tuple(reader.dictionary())))


def _parse_signature(reader: Reader, parts: Parts) -> None:
    def port(named: bool) -> tuple[str, Value, Attrs]:
        name = reader.name() if named and reader.peek.startswith("%") else ""
        if name:
            reader.require(":")
        found = name, Value(reader.type()), tuple(reader.dictionary())
        reader.location()
        return found

    args, results = reader.listed("(", lambda: port(True)), list[tuple[str, Value, Attrs]]()
    if reader.accept("->"):
        results = reader.listed("(", lambda: port(False)) if reader.peek == "(" else [("", Value(reader.type()), ())]
    parts.args = [(name, value) for name, value, _ in args if name] or (None if args else [])
    parts.attrs["function_type"] = Signature(*(tuple(v.type for _, v, _ in side) for side in (args, results)))
    for key, side in (("arg_attrs", args), ("res_attrs", results)):
        if any(attrs for _, _, attrs in side):
            parts.attrs[key] = tuple(attrs for _, _, attrs in side)
    if reader.accept("workgroup"):
        shared = reader.listed("(", reader.argument)
        parts.args, parts.attrs["workgroup_attributions"] = (parts.args or []) + shared, len(shared)


def _show_signature(writer: Writer, op: Op) -> str:
    def ports(texts: Sequence[str], key: str) -> list[str]:
        return [f"{t} {dictionary(a)}".strip() for t, a in zip(texts, op.attr(key) or [()] * len(texts), strict=True)]

    inputs, results = op.attr("function_type")
    args = writer.declare(op.regions[0]) if op.regions else list(map(spell, inputs))
    shown = f"({', '.join(ports(list(map(spell, results)), 'res_attrs'))})" if op.attr("res_attrs") else arrow(results)
    text = f"({', '.join(ports(args[: len(inputs)], 'arg_attrs'))})" + (f" -> {shown}" if results else "")
    return text + (f" workgroup({', '.join(args[len(inputs) :])})" if args[len(inputs) :] else "")


def _verify_function(op: Op, _: Scope) -> None:
    need(op.attr("function_type"), "it lacks its function_type. Add it.")
    inputs, results = op.attr("function_type")
    for key, types in (("arg_attrs", inputs), ("res_attrs", results)):
        need(len(op.attr(key, types)) == len(types), f"{key} must have {len(types)} entries.")
    need(op.regions or op.name == "func.func", "it has no body. Add one.")
    for body in op.regions:
        same_types("its arguments", body.args[: len(body.args) - op.attr("workgroup_attributions", 0)], inputs)
        same_types("the values that it returns", body.returns, results)
        need(not body.captures(), "it uses a value from outside. Pass that as an argument.")


def _verify_call(op: Op, scope: Scope) -> None:
    callee = scope.symbols.get(op.attr("callee"))
    need(callee and callee.attr("function_type"), f"there is no function @{op.attr('callee')}. Define it.")
    assert callee
    same_types("its operands", op.operands, callee.attr("function_type").inputs)
    same_types("its results", op.results, callee.attr("function_type").results)


def _verify_module(op: Op, _: Scope) -> None:
    need(len(op.regions) == 1 and not op.regions[0].args, "it needs one region, without arguments.")


_VISIBILITY = Kind(lambda reader: reader.take(), str, *KINDS["string"][2:4], "public|private|nested")
KINDS |= {
    "visibility": _VISIBILITY,
    "signature": attribute(
        lambda text: Signature(*map(tuple, _reader(text).signature())),
        lambda signature: f"({', '.join(map(spell, signature.inputs))}) -> {arrow(signature.results)}",
    ),
    "dictionaries": attribute(_read_dictionaries, lambda entries: listed(dictionary(e) or "{}" for e in entries)),
}
PIECES |= {"signature": Piece(_parse_signature, _show_signature)}

_FUNCTION = {"results": 0, "verify": _verify_function}
_SIGNATURE = "$function_type:signature $arg_attrs:dictionaries $res_attrs:dictionaries"
_HIDDEN = ("function_type", "arg_attrs", "res_attrs", "workgroup_attributions")
_ATTRIBUTES = "?( attributes {} )?"
RETURN = "{} ?( %values* : T(values) )?"

define("builtin", "module", f"?( $sym_name:name )? {_ATTRIBUTES} R", results=0, verify=_verify_module)
define("gpu", "module", f"$sym_name:name ?( $targets:text )? {_ATTRIBUTES} R", results=0, verify=_verify_module)
define(
    "func",
    "func",
    f"?( $sym_visibility:visibility )? $sym_name:name ~<signature> {_ATTRIBUTES} ?( R )?",
    more=_SIGNATURE,
    hidden=_HIDDEN,
    terminator="func.return",
    **_FUNCTION,
)
define(
    "gpu",
    "func",
    f"$sym_name:name ~<signature> ?( kernel $gpu.kernel:unit )? {_ATTRIBUTES} R",
    more=f"{_SIGNATURE} $workgroup_attributions:i64 $known_block_size:i32s $known_grid_size:i32s",
    hidden=_HIDDEN,
    loose=("gpu.kernel", "sym_name", "workgroup_attributions"),
    terminator="gpu.return",
    **_FUNCTION,
)
define("func", "call", "$callee:symbol ~( %operands* ) {} : T->T", results=None, verify=_verify_call)
for _dialect, _name in (
    ("func", "return"),
    ("gpu", "return"),
    ("linalg", "yield"),
    ("tensor", "yield"),
):
    define(_dialect, _name, RETURN, results=0)
define("cf", "assert", "%condition , $msg:string {}", results=0)
define("builtin", "unrealized_conversion_cast", "?( %inputs* : T(inputs) )? to T(=) {}", results=None)

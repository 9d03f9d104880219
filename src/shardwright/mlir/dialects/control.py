"""Modules, functions and calls: their spelling and their verifiers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shardwright.core.ir import Attrs, Op, Type, Value
from shardwright.mlir.asm.kinds import KINDS, attribute_kind, format_list
from shardwright.mlir.asm.literals import format_type
from shardwright.mlir.asm.parser import Reader
from shardwright.mlir.asm.places import Document, Invalid, error_at, require
from shardwright.mlir.asm.printer import Writer, format_dictionary, format_result_types
from shardwright.mlir.asm.syntax import PIECES, Argument, Parts, Piece, Scope, define
from shardwright.mlir.asm.tokens import Cursor, Signature
from shardwright.mlir.dialects.checks import expect_types


def symbols(module: Op) -> dict[str, Op]:
    """Return the ops of a module that have a name, by that name."""
    named: dict[str, Op] = {}
    for op in module.regions[0].ops:
        name = op.attr("sym_name")
        if name is None:
            continue
        if name in named:
            raise error_at(op, f"@{name} is defined twice. Give one another name.")
        named[name] = op
    return named


# A function's signature


class _Declared(NamedTuple):
    """An argument or a result in a function's signature."""

    type: Type
    attrs: Attrs = ()
    name: str = ""  # only the arguments of a function with a body have one


def _parse_signature(reader: Reader, parts: Parts) -> None:
    inputs = reader.parse_list("(", lambda: _parse_input(reader))
    results = _parse_results(reader)
    named = [Argument(entry.name, Value(entry.type)) for entry in inputs if entry.name]
    # Inputs without names leave it to the body's label to name them.
    parts.args = named if named or not inputs else None
    parts.attrs["function_type"] = Signature(
        inputs=tuple(entry.type for entry in inputs), results=tuple(entry.type for entry in results)
    )
    for key, entries in (("arg_attrs", inputs), ("res_attrs", results)):
        if any(entry.attrs for entry in entries):
            parts.attrs[key] = tuple(entry.attrs for entry in entries)
    if reader.accept("workgroup"):
        # A kernel's shared buffers are further arguments of its body.
        buffers = reader.parse_list("(", reader.parse_argument)
        parts.args = named + buffers
        parts.attrs["workgroup_attributions"] = len(buffers)


def _parse_input(reader: Reader) -> _Declared:
    name = ""
    if reader.peek.startswith("%"):
        name = reader.parse_value_name()
        reader.require(":")
    return _parse_declared(reader, name)


def _parse_results(reader: Reader) -> list[_Declared]:
    if not reader.accept("->"):
        return []
    if reader.peek == "(":
        return reader.parse_list("(", lambda: _parse_declared(reader))
    return [_Declared(reader.parse_type())]


def _parse_declared(reader: Reader, name: str = "") -> _Declared:
    type = reader.parse_type()
    attrs = tuple(reader.parse_dictionary())
    reader.skip_location()
    return _Declared(type, attrs, name)


def _show_signature(writer: Writer, op: Op) -> str:
    signature: Signature = op.attr("function_type")
    args = writer.declare_arguments(op.regions[0]) if op.regions else list(map(format_type, signature.inputs))
    inputs = args[: len(signature.inputs)]
    buffers = args[len(signature.inputs) :]

    text = _show_declared(inputs, op.attr("arg_attrs"))
    if signature.results and op.attr("res_attrs"):
        text += " -> " + _show_declared(list(map(format_type, signature.results)), op.attr("res_attrs"))
    elif signature.results:
        text += " -> " + format_result_types(signature.results)
    if buffers:
        text += f" workgroup({', '.join(buffers)})"
    return text


def _show_declared(texts: Sequence[str], attrs: Sequence[Attrs] | None) -> str:
    """Return arguments or results in parentheses, each followed by its attributes."""
    if attrs:
        texts = [f"{text} {format_dictionary(own)}".strip() for text, own in zip(texts, attrs, strict=True)]
    return f"({', '.join(texts)})"


def _read_function_type(text: str) -> Signature:
    return Cursor(Document("", text)).parse_signature()


def _write_function_type(signature: Signature) -> str:
    return f"({', '.join(map(format_type, signature.inputs))}) -> {format_result_types(signature.results)}"


def _read_dictionaries(text: str) -> tuple[Attrs, ...]:
    cursor = Cursor(Document("", text))
    return tuple(map(tuple, cursor.parse_list("[", cursor.parse_dictionary)))


def _write_dictionaries(dictionaries: Sequence[Attrs]) -> str:
    return format_list(format_dictionary(entries) or "{}" for entries in dictionaries)


# Verifiers


def _verify_module(op: Op, _: Scope) -> None:
    require(len(op.regions) == 1 and not op.regions[0].args, "it needs one region, without arguments.")


def _verify_function(op: Op, _: Scope) -> None:
    signature: Signature = op.attr("function_type")
    require(signature, "it lacks its function_type. Add it.")
    for key, types in (("arg_attrs", signature.inputs), ("res_attrs", signature.results)):
        attrs = op.attr(key)
        require(attrs is None or len(attrs) == len(types), f"{key} must have {len(types)} entries.")
    require(op.regions or op.name == "func.func", "it has no body. Add one.")
    for body in op.regions:
        input_count = len(body.args) - op.attr("workgroup_attributions", 0)
        expect_types("its arguments", body.args[:input_count], signature.inputs)
        expect_types("the values that it returns", body.returns, signature.results)
        require(not body.captures(), "it uses a value from outside. Pass that as an argument.")


def _verify_call(op: Op, scope: Scope) -> None:
    callee = scope.symbols.get(op.attr("callee"))
    signature = callee.attr("function_type") if callee else None
    if not signature:
        raise Invalid(f"there is no function @{op.attr('callee')}. Define it.")
    expect_types("its operands", op.operands, signature.inputs)
    expect_types("its results", op.results, signature.results)


# Definitions

KINDS["visibility"] = KINDS["string"]._replace(parse=Cursor.take, show=str, starts="public|private|nested")
KINDS["signature"] = attribute_kind(_read_function_type, _write_function_type)
KINDS["dictionaries"] = attribute_kind(_read_dictionaries, _write_dictionaries)
PIECES["signature"] = Piece(_parse_signature, _show_signature)

RETURN = "{} ?( %values* : T(values) )?"
ATTRIBUTES = "?( attributes {} )?"
_SIGNATURE = "$function_type:signature $arg_attrs:dictionaries $res_attrs:dictionaries"
_SHOWN_IN_SIGNATURE = ("function_type", "arg_attrs", "res_attrs", "workgroup_attributions")

define("builtin", "module", f"?( $sym_name:name )? {ATTRIBUTES} R", results=0, verify=_verify_module)
define("gpu", "module", f"$sym_name:name ?( $targets:text )? {ATTRIBUTES} R", results=0, verify=_verify_module)
define(
    "func",
    "func",
    f"?( $sym_visibility:visibility )? $sym_name:name ~<signature> {ATTRIBUTES} ?( R )?",
    more=_SIGNATURE,
    results=0,
    hidden=_SHOWN_IN_SIGNATURE,
    terminator="func.return",
    verify=_verify_function,
)
define(
    "gpu",
    "func",
    f"$sym_name:name ~<signature> ?( kernel $gpu.kernel:unit )? {ATTRIBUTES} R",
    more=f"{_SIGNATURE} $workgroup_attributions:i64 $known_block_size:i32s $known_grid_size:i32s",
    results=0,
    hidden=_SHOWN_IN_SIGNATURE,
    not_properties=("gpu.kernel", "sym_name", "workgroup_attributions"),
    terminator="gpu.return",
    verify=_verify_function,
)
define("func", "call", "$callee:symbol ~( %operands* ) {} : T->T", results=None, verify=_verify_call)
define("func", "return", RETURN, results=0)
define("gpu", "return", RETURN, results=0)
define("cf", "assert", "%condition , $msg:string {}", results=0)
define("builtin", "unrealized_conversion_cast", "?( %inputs* : T(inputs) )? to T(=) {}", results=None)

"""The linalg dialect's spelling and verifiers. `structured` says what its ops mean."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.ir.affine import AffineExpr, AffineMap

from shardwright.core.ir import Attrs, Builder, Op, Region, Type, Value
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.kinds import KINDS, Kind, attribute_kind, enum_kind, format_list
from shardwright.mlir.asm.literals import CONSTANT_TERM, linear_coefficients
from shardwright.mlir.asm.parser import Reader
from shardwright.mlir.asm.places import Invalid, require
from shardwright.mlir.asm.printer import Writer, format_dictionary
from shardwright.mlir.asm.syntax import PIECES, SYNTAX, Parts, Piece, Scope, define, operand_group
from shardwright.mlir.dialects.checks import expect_types, infer_index
from shardwright.mlir.dialects.control import RETURN
from shardwright.mlir.dialects.named_linalg import CONTRACTIONS, FUNCTIONS, POINTWISE, WINDOWED
from shardwright.mlir.dialects.structured import Structure, structure_of

# Verifiers and result types


def _infer_results(op: Op) -> list[Type]:
    """There is a result for each output that is a tensor. A memref is changed in place."""
    return [out.type for out in operand_group(op, "outs") if out.type.kind == "tensor"]


def _verify_structured(op: Op, scope: Scope) -> None:
    signature = op.signature()
    if signature in scope.verified:
        return
    scope.verified.add(signature)
    nest = structure_of(op)
    _verify_maps(nest, op.operands)
    if op.regions:
        elements = [Type.scalar(operand.dtype) for operand in op.operands]
        expect_types("its body's arguments", nest.body.args, elements)
        expect_types("the values that it yields", nest.body.returns, elements[nest.ins :])
    expect_types("its results", op.results, _infer_results(op))


def _verify_maps(nest: Structure, operands: Sequence[Value]) -> None:
    """Each operand has a map of its rank, which stays inside it."""
    require(len(nest.maps) == len(operands), f"it has {len(operands)} operands and {len(nest.maps)} maps.")
    pairs = list(zip(nest.maps, operands, strict=True))
    for number, (map, operand) in enumerate(pairs):
        if len(map) != operand.rank:
            raise Invalid(f"operand {number} has {operand.rank} dimensions, but its map has {len(map)} results.")
    trips = nest.sizes([operand.shape for operand in operands])
    for number, (map, operand) in enumerate(pairs):
        for dim, expr in enumerate(map):
            last = _largest_index(expr, trips)
            if last is not None and last >= operand.shape[dim]:
                raise Invalid(
                    f"the loops reach index {last} in dimension {dim} of operand {number}, which is too short."
                )


def _largest_index(expr: AffineExpr, trips: Sequence[int]) -> int | None:
    """Return the largest value of `expr`, or None if it is not linear or has a loop that is empty or dynamic."""
    coefficients = linear_coefficients(expr)
    if coefficients is None:
        return None
    largest = coefficients.pop(CONSTANT_TERM, 0)
    for loop, coefficient in coefficients.items():
        if not 0 < trips[loop] < DYNAMIC:
            return None
        largest += max(coefficient, 0) * (trips[loop] - 1)
    return largest


def _verify_softmax(op: Op, _: Scope) -> None:
    require(len(op.operands) == 2 and op.operands[0].shape == op.operands[1].shape, "it needs one in and one like out.")
    require(0 <= op.attr("dimension") < op.operands[0].rank, "its dimension is not one of the operand's. Count from 0.")
    expect_types("its results", op.results, _infer_results(op))


def _verify_index(op: Op, scope: Scope) -> None:
    owners = [parent for parent in scope.parents if parent.name in STRUCTURED]
    require(owners, "it must be inside the body of a linalg op.")
    loop_count = len(structure_of(owners[-1]).reductions)
    require(0 <= op.attr("dim") < loop_count, "the op around it has no such loop.")


def _with_body_and_maps(op: Op) -> Op:
    """Return a named op as the generic form shows it."""
    nest = structure_of(op)
    attrs = op.attrs
    if "indexing_maps" in SYNTAX[op.name].kinds:
        loop_count = len(nest.reductions)
        attrs = op.attrs_with(indexing_maps=tuple(str(AffineMap(loop_count, 0, map)) for map in nest.maps))
    return Op(op.name, op.operands, op.results, attrs, (nest.body,))


# The body of linalg.map and linalg.reduce. One of a single op has a short form, `{ arith.addf }`, before the operands.

_SHORT_BODY = "sw.short"


class _ShortBody(NamedTuple):
    """The op of a body that was written in the short form."""

    name: str
    attrs: Attrs


def _parse_short_body(reader: Reader, parts: Parts) -> None:
    if reader.accept("{"):
        name = reader.take()
        inner = Parts()
        reader.parse_attributes(SYNTAX.get(name), inner)
        reader.require("}")
        parts.attrs[_SHORT_BODY] = _ShortBody(name, tuple(inner.attrs.items()))


def _show_short_body(writer: Writer, op: Op) -> str:
    if not op.attr(_SHORT_BODY):
        return ""
    inner = op.regions[0].ops[0]
    attrs = format_dictionary(writer.format_attributes(inner, SYNTAX.get(inner.name), dict(inner.attrs)))
    return f"{{ {inner.name} {attrs} }}" if attrs else f"{{ {inner.name} }}"


def _parse_body(reader: Reader, parts: Parts) -> None:
    if _SHORT_BODY in parts.attrs:
        parts.regions = [_expand_short_body(parts)]
        return
    args = reader.parse_list("(", reader.parse_argument)
    body = reader.parse_region(args, "linalg.yield")
    parts.regions = [body] if body else []


def _expand_short_body(parts: Parts) -> Region:
    short: _ShortBody = parts.attrs[_SHORT_BODY]
    types = [Type.scalar(operand.dtype) for operand in parts.operands(["ins", "outs"])]
    require(types, "it has no outs. Give it one.")
    is_reduce = "dimensions" in parts.attrs

    def emit_body(b: Builder, *args: Value) -> Sequence[Value]:
        # In a reduction the output comes first. A map does not use it.
        operands = args[::-1] if is_reduce else args[:-1]
        return b.emit(short.name, operands, types[-1:], short.attrs)

    return Builder().region(types, emit_body)


def _show_body(writer: Writer, op: Op) -> str:
    if op.attr(_SHORT_BODY):
        return ""
    args = writer.declare_arguments(op.regions[0])
    return f"({', '.join(args)}) {writer.format_region(op, 0, SYNTAX[op.name])}"


# Definitions


def _enum_kind(name: str, words: str) -> Kind:
    """Linalg writes an enumeration in full even inline."""
    kind = enum_kind(f"#linalg.{name}<{{}}>", words)
    return attribute_kind(kind.read, kind.write)


def _read_iterators(text: str) -> tuple[str, ...]:
    return tuple(re.findall("parallel|reduction", text))


def _write_iterators(kinds: Sequence[str]) -> str:
    return format_list(f"#linalg.iterator_type<{kind}>" for kind in kinds)


def _write_quoted_iterators(kinds: Sequence[str]) -> str:
    return format_list(f'"{kind}"' for kind in kinds)


KINDS["type_fn"] = _enum_kind("type_fn", "cast_signed cast_unsigned")
KINDS["elementwise_kind"] = _enum_kind("elementwise_kind", FUNCTIONS)
KINDS["unary_fn"] = _enum_kind("unary_fn", FUNCTIONS)
KINDS["binary_fn"] = _enum_kind("binary_fn", FUNCTIONS)
KINDS["iterators"] = attribute_kind(_read_iterators, _write_iterators)._replace(write_custom=_write_quoted_iterators)
PIECES["short_body"] = Piece(_parse_short_body, _show_short_body)
PIECES["body"] = Piece(_parse_body, _show_body)
# linalg.generic may have a second dictionary. It is read into the first, and written there.
PIECES["more_attributes"] = Piece(lambda reader, parts: reader.parse_attributes(None, parts), lambda writer, op: "")

_OPERANDS = "?( ins ~( %ins* : T(ins) ) )? outs ~( %outs* : T(outs) )"
_RESULTS = "?( -> T(=) )?"
_MAPS = "?( indexing_maps = $indexing_maps:maps )?"
_CAST = "$cast:type_fn"
_DIMENSIONS = "dimensions = $dimensions:i64s {}"


def _define_structured(names: str, text: str, **fields: Any) -> None:
    define("linalg", names, text, results=None, terminator="linalg.yield", verify=_verify_structured, **fields)


def _define_named(names: str, before: str = "", more: str = "") -> None:
    text = f"{before} {{}} {_OPERANDS} {_RESULTS}"
    _define_structured(names, text, more=more, segments="ins outs", to_generic=_with_body_and_maps)


_define_named(" ".join(CONTRACTIONS))
_define_named(POINTWISE)
# Most of the next two lines replace a definition from above, for an op that takes attributes.
_define_named("copy matmul_transpose_a matmul_transpose_b", more=_CAST)
_define_named("matmul batch_matmul batch_reduce_matmul contract", before=_MAPS, more=_CAST)
_define_named(WINDOWED, more="$strides:typed $dilations:typed")
_define_named("elementwise", before=f"kind ~= ~$kind:elementwise_kind {_MAPS}")
_define_named("elemwise_unary", more=f"$fun:unary_fn {_CAST}")
_define_named("elemwise_binary", more=f"$fun:binary_fn {_CAST}")

_define_structured(
    "transpose",
    f"{_OPERANDS} permutation = $permutation:i64s {{}}",
    infer=_infer_results,
    to_generic=_with_body_and_maps,
)
_define_structured("broadcast", f"{_OPERANDS} {_DIMENSIONS}", infer=_infer_results, to_generic=_with_body_and_maps)
_define_structured("reduce", f"<short_body> {_OPERANDS} {_DIMENSIONS} <body>", infer=_infer_results)
_define_structured("map", f"<short_body> {_OPERANDS} {{}} <body>", infer=_infer_results)
_define_structured(
    "generic",
    f"{{}} {_OPERANDS} ?( attrs = <more_attributes> )? R {_RESULTS}",
    more="$indexing_maps:maps! $iterator_types:iterators!",
    segments="ins outs",
)
# The ops that have a `Structure`.
STRUCTURED = frozenset(name for name, syntax in SYNTAX.items() if syntax.verify is _verify_structured)

define(
    "linalg",
    "softmax",
    f"{{}} dimension ~( $dimension:i64 ) {_OPERANDS} {_RESULTS}",
    results=None,
    verify=_verify_softmax,
)
define("linalg", "index", "$dim:i64 {} : T(=)", infer=infer_index, verify=_verify_index)
define("linalg", "yield", RETURN, results=0)

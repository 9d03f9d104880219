"""Convert one of MLIR's types, attributes or locations to ours. A `ShardingError` from here lacks only its place."""

from __future__ import annotations

import re

from jax.extend.mlir import ir

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Dense, Source, Struct, Type
from shardwright.core.ir.attributes import known_values
from shardwright.core.ir.types import DTYPES, is_integer
from shardwright.stablehlo.reader.frames import is_constraint_helper, is_library

ELIDED_CONSTANT = "a constant's elements are missing from the text. Export it without eliding them."
UNNAMED_FILE = "-"  # what MLIR calls the text that it is parsing

_STRUCT = re.compile(r"#(stablehlo\.(?:dot|gather|scatter)|chlo\.ragged_dot)<(.*)>", re.DOTALL)
_STRUCT_FIELD = re.compile(r"(\w+) = (?:\[(.*?)\]|(\d+))")
# Integer tensors up to this size, such as paddings and constant indices, are read as numbers too.
_MAX_KNOWN_ELEMENTS = 64


def type_of(type: ir.Type) -> Type:
    if not isinstance(type, ir.ShapedType):
        return Type((), str(type))
    if not isinstance(type, ir.RankedTensorType) or not type.has_static_shape:
        raise ShardingError(f"{type} has a dynamic shape, and tiles need sizes. Export the program for fixed shapes.")
    dtype = str(type.element_type)
    if dtype not in DTYPES:
        raise ShardingError(
            f"{type} has an element type that XLA cannot run. Convert it to a float or an integer type."
        )
    return Type(tuple(type.shape), dtype)


def attribute_of(attribute: ir.Attribute) -> object:
    """One of the forms in `core.ir.attributes`. What no rule looks into stays text."""
    text = str(attribute)
    if isinstance(attribute, ir.DenseElementsAttr):
        return _to_dense(attribute, text)
    if isinstance(attribute, ir.DenseI64ArrayAttr):
        return tuple(attribute)
    if isinstance(attribute, ir.DenseBoolArrayAttr) and len(attribute):  # An empty tuple is written as integers.
        return tuple(attribute)
    if isinstance(attribute, ir.BoolAttr) or (isinstance(attribute, ir.IntegerAttr) and text.endswith(": i64")):
        return attribute.value
    if struct := _STRUCT.fullmatch(text):
        return _to_struct(*struct.groups())
    return text


def _to_dense(attribute: ir.DenseElementsAttr, text: str) -> Dense:
    type = type_of(attribute.type)
    literal, _, _ = text.rpartition(" : ")
    if attribute.is_splat and type.size:
        return Dense(type, literal, known_values(attribute.get_splat_value().value))
    if is_integer(type.dtype) and type.size <= _MAX_KNOWN_ELEMENTS:
        return Dense(type, literal, tuple(ir.DenseIntElementsAttr(attribute)) if type.size else ())
    return Dense(type, literal, None)


def _to_struct(name: str, body: str) -> Struct:
    fields = []
    for key, numbers, number in _STRUCT_FIELD.findall(body):
        value = int(number) if number else tuple(map(int, re.findall(r"\d+", numbers)))
        fields.append((key, value))
    return Struct(name, tuple(fields))


def complex_literal(constant: ir.Operation) -> Dense:
    """The value of a complex constant, which jaxlib cannot hand out as an attribute."""
    printed = constant.get_asm(print_generic_op_form=True, use_local_scope=True, assume_verified=True)
    literal = re.search(r"dense<[^>]*>", printed)
    if not literal:
        raise ShardingError(ELIDED_CONSTANT)
    zero_or_one = re.fullmatch(r"dense<\(([01])\.0+e\+00,0\.0+e\+00\)>", literal[0])
    return Dense(type_of(constant.result.type), literal[0], (int(zero_or_one[1]),) if zero_or_one else None)


def source_of(location: ir.Location, name: str) -> Source:
    """The innermost line that is no library's, if there is one. Text without locations has its lines in `name`."""
    pending = [location]
    scope = ""
    while pending:
        location = pending.pop()
        if isinstance(location, ir.NameLoc):
            text = location.name_str  # the op's kind with a colon, its name stack, or the function of a frame
            if scope and isinstance(location.child_loc, ir.FileLineColLoc) and is_constraint_helper(text):
                continue
            if not scope and not text.endswith(":"):
                scope = text
            pending.append(location.child_loc)
        elif isinstance(location, ir.CallSiteLoc):
            pending += [location.caller, location.callee]
        elif isinstance(location, ir.FusedLoc):
            pending += reversed(location.locations)
        elif isinstance(location, ir.FileLineColLoc) and not is_library(location.filename):
            file = name if location.filename == UNNAMED_FILE else location.filename
            return Source(file, location.start_line, scope)
    return Source(scope=scope)


class SourceCache:
    """`source_of` for one module. The ops of repeated layers share their locations, so each is walked once."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._sources: dict[ir.Attribute, Source] = {}

    def find(self, location: ir.Location) -> Source:
        key = location.attr
        source = self._sources.get(key)
        if source is None:
            source = self._sources[key] = source_of(location, self._name)
        return source

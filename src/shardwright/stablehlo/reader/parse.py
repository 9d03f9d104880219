"""Between jaxlib's MLIR objects and ours: modules, types, attributes and source lines."""

from __future__ import annotations

import io
import os
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Dense, Source, Struct, Type
from shardwright.core.ir.attributes import known_values
from shardwright.core.ir.types import DTYPES, is_integer
from shardwright.stablehlo.reader.hlo import converted, is_hlo

_BYTECODE = b"ML\xefR"
_STRUCT = re.compile(r"#(stablehlo\.(?:dot|gather|scatter)|chlo\.ragged_dot)<(.*)>", re.DOTALL)
_PACKAGE = Path(__file__).parents[2]
_PLUMBING = tuple(
    f"{folder}{os.sep}" for folder in (Path(jax.__file__).parent, _PACKAGE / "api", _PACKAGE / "jax_runtime")
)
# Integer tensors up to this size, such as paddings and constant indices, are read as numbers too.
_SMALL = 64
MAX_BRACKETS = 400
_NOT_CODE = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|//[^\n]*|->|>=|<=')
_BRACKETS = np.array([(chr(c) in "([{<") - (chr(c) in ")]}>") for c in range(256)], np.int8)


def parse(source: str | bytes, name: str) -> ir.Module:
    """Parse and verify text, bytecode, a portable artifact or HLO text. `name` stands for it in messages."""
    context = make_ir_context()
    try:
        if isinstance(source, bytes) and is_bytecode(source):
            if b"StableHLO_v" in source[:32]:
                return stablehlo.deserialize_portable_artifact(context, source)
            return ir.Module.parse(source, context)
        text = source.decode("utf-8-sig") if isinstance(source, bytes) else source.removeprefix("\ufeff")
        text = io.StringIO(text, newline=None).read()
        _check_brackets(text, name)
        return ir.Module.parse(converted(text, name) if is_hlo(text) else text, context)
    except UnicodeError as error:
        raise ShardingError(f"{name} is neither UTF-8 text nor MLIR bytecode. Save it as one of those.") from error
    except ir.MLIRError as error:
        first = error.error_diagnostics[0] if error.error_diagnostics else None
        cause, where = (first.message.splitlines()[0][:300], first.location) if first else ("it is not MLIR", None)
        place, shown = name, ""
        where = where and ir.Location.from_attr(where.attr, context)  # Only this gives it its own class.
        if isinstance(where, ir.FileLineColLoc) and where.filename == "-" and where.start_line:
            place = f"{name}:{where.start_line}:{where.start_col}"
            shown = "".join(f"\n    {line.strip()[:160]}" for line in text.split("\n")[where.start_line - 1 :][:1])
        elif where is not None and (found := source_of(where, name)).file:
            place = f"{name}, at the op from {found}"
        remedy = "Give a StableHLO module, as jax.jit(f).lower(...).as_text() prints it."
        raise ShardingError(f"{place}: {cause}{shown}\n{remedy}") from None
    except ShardingError:
        raise
    except ValueError as error:
        raise ShardingError(
            f"{name} is damaged, or from a newer StableHLO than this jaxlib reads. Export it again."
        ) from error


def is_bytecode(content: bytes) -> bool:
    return content.startswith(_BYTECODE)


def _check_brackets(text: str, name: str) -> None:
    """MLIR's parser recurses, and would overflow the stack."""
    code = np.frombuffer(_NOT_CODE.sub("", text).encode(errors="replace"), np.uint8)
    steps = _BRACKETS[code]
    if (steps[steps != 0].cumsum(dtype=np.int32) > MAX_BRACKETS).any():
        raise ShardingError(f"{name} nests brackets more than {MAX_BRACKETS} deep. Flatten the program.")


def ops_named(root: ir.Operation, name: str) -> list[ir.Operation]:
    pending = [root]
    for op in pending:
        pending += [inner.operation for region in op.regions for block in region.blocks for inner in block.operations]
    return [op for op in pending if op.name == name]


def bytecode(text: str) -> bytes:
    buffer = io.BytesIO()
    ir.Module.parse(text, make_ir_context()).operation.write_bytecode(buffer)
    return buffer.getvalue()


def source_of(location: ir.Location, name: str) -> Source:
    """The innermost line that is the user's, or else a library's. Text without locations has its lines in `name`."""
    pending, scope, library = [location], "", None
    while pending:
        loc = pending.pop()
        if isinstance(loc, ir.FileLineColLoc) and not loc.filename.startswith(_PLUMBING):
            found = Source(name if loc.filename == "-" else loc.filename, loc.start_line, scope)
            if "site-packages" not in found.file:
                return found
            library = library or found
        if isinstance(loc, ir.NameLoc):
            scope = scope or ("" if loc.name_str.endswith(":") else loc.name_str)
            pending.append(loc.child_loc)
        elif isinstance(loc, ir.CallSiteLoc):
            pending += [loc.caller, loc.callee]
        elif isinstance(loc, ir.FusedLoc):
            pending += reversed(loc.locations)
    return library or Source(scope=scope)


def type_of(type: ir.Type) -> Type:
    """Raises a `ShardingError` whose message lacks only the place."""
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


def attribute_of(attribute: ir.Attribute) -> Any:
    text = str(attribute)
    if isinstance(attribute, ir.DenseElementsAttr):
        return _dense(attribute, text)
    if isinstance(attribute, ir.DenseI64ArrayAttr) or (isinstance(attribute, ir.DenseBoolArrayAttr) and len(attribute)):
        return tuple(attribute)
    if isinstance(attribute, ir.BoolAttr) or (isinstance(attribute, ir.IntegerAttr) and text.endswith(": i64")):
        return attribute.value
    if found := _STRUCT.fullmatch(text):
        fields = re.findall(r"(\w+) = (?:\[(.*?)\]|(\d+))", found[2])
        return Struct(
            found[1], tuple((k, int(n) if n else tuple(map(int, re.findall(r"\d+", ns)))) for k, ns, n in fields)
        )
    return text


def complex_literal(op: ir.Operation) -> Dense:
    """The value of a complex constant, which jaxlib cannot hand out as an attribute."""
    printed = op.get_asm(print_generic_op_form=True, use_local_scope=True, assume_verified=True)
    if not (literal := re.search(r"dense<[^>]*>", printed)):
        raise ShardingError("a constant's elements are missing from the text. Export it without eliding them.")
    real = re.fullmatch(r"dense<\(([01])\.0+e\+00,0\.0+e\+00\)>", literal[0])
    return Dense(type_of(op.result.type), literal[0], (int(real[1]),) if real else None)


def _dense(attribute: ir.DenseElementsAttr, text: str) -> Dense:
    type, text, values = type_of(attribute.type), text.rpartition(" : ")[0], None
    if attribute.is_splat and type.size:
        values = known_values(attribute.get_splat_value().value)
    elif is_integer(type.dtype) and type.size <= _SMALL:
        values = tuple(ir.DenseIntElementsAttr(attribute)) if type.size else ()
    return Dense(type, text, values)

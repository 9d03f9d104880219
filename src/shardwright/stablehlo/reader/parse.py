"""Get an MLIR module from what a user gives: text, bytecode, a portable artifact or HLO text.

Input that cannot be read raises a `ShardingError` that gives its place.
"""

from __future__ import annotations

import io
import re

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context

from shardwright.core.errors import ShardingError
from shardwright.stablehlo.reader import hlo
from shardwright.stablehlo.reader.convert import UNNAMED_FILE, source_of

_BYTECODE_MAGIC = b"ML\xefR"
_MAX_BRACKETS = 400  # MLIR's parser recurses, and would overflow the stack.
# Strings, comments and operators: brackets in these open and close nothing.
_NOT_BRACKETS = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|//[^\n]*|->|>=|<=')
# For each byte, what it adds to the depth of brackets.
_DEPTH_STEPS = np.array([(chr(byte) in "([{<") - (chr(byte) in ")]}>") for byte in range(256)], np.int8)


def parse(source: str | bytes, name: str) -> ir.Module:
    """Parse and verify a module in any of its forms. `name` stands for it in messages."""
    context = make_ir_context()
    text = ""
    try:
        if isinstance(source, bytes) and is_bytecode(source):
            if b"StableHLO_v" in source[:32]:
                return stablehlo.deserialize_portable_artifact(context, source)
            return ir.Module.parse(source, context)
        text = _normalize(source)
        _check_brackets(text, name)
        return ir.Module.parse(hlo.to_stablehlo(text, name) if hlo.is_hlo(text) else text, context)
    except UnicodeError as error:
        raise ShardingError(f"{name} is neither UTF-8 text nor MLIR bytecode. Save it as one of those.") from error
    except ir.MLIRError as error:
        remedy = "Give a StableHLO module, as jax.jit(f).lower(...).as_text() prints it."
        raise ShardingError(f"{_describe(error, text, name, context)}\n{remedy}") from None
    except ShardingError:  # It is a ValueError too.
        raise
    except ValueError as error:
        raise ShardingError(
            f"{name} is damaged, or from a newer StableHLO than this jaxlib reads. Export it again."
        ) from error


def verified(text: str) -> str:
    """A module of our own making, once MLIR has found nothing wrong with it."""
    context = make_ir_context()
    try:
        ir.Module.parse(text, context)
    except ir.MLIRError as error:
        complaint = " ".join(_describe(error, text, "the per-device program", context).split())
        raise ShardingError(f"Internal error: the output does not verify: {complaint}. Please report it.") from None
    return text


def is_bytecode(content: bytes) -> bool:
    return content.startswith(_BYTECODE_MAGIC)


def bytecode(text: str) -> bytes:
    buffer = io.BytesIO()
    ir.Module.parse(text, make_ir_context()).operation.write_bytecode(buffer)
    return buffer.getvalue()


def all_ops(root: ir.Operation) -> list[ir.Operation]:
    """At any depth, the outer ones first."""
    ops = [root]
    for op in ops:
        for region in op.regions:
            for block in region.blocks:
                ops += [view.operation for view in block.operations]
    return ops


def ops_named(root: ir.Operation, name: str) -> list[ir.Operation]:
    return [op for op in all_ops(root) if op.name == name]


def _normalize(source: str | bytes) -> str:
    """Text without a byte order mark, and with Unix's ends of lines."""
    text = source.decode("utf-8-sig") if isinstance(source, bytes) else source.removeprefix("\ufeff")
    return io.StringIO(text, newline=None).read()


def _check_brackets(text: str, name: str) -> None:
    code = _NOT_BRACKETS.sub("", text).encode(errors="replace")
    steps = _DEPTH_STEPS[np.frombuffer(code, np.uint8)]
    depths = steps[steps != 0].cumsum(dtype=np.int32)
    if (depths > _MAX_BRACKETS).any():
        raise ShardingError(f"{name} nests brackets more than {_MAX_BRACKETS} deep. Flatten the program.")


def _describe(error: ir.MLIRError, text: str, name: str, context: ir.Context) -> str:
    """The place and the cause of MLIR's first complaint, and the line of `text` that it is about."""
    if not error.error_diagnostics:
        return f"{name}: it is not MLIR"
    diagnostic = error.error_diagnostics[0]
    cause = diagnostic.message.splitlines()[0][:300]
    location = ir.Location.from_attr(diagnostic.location.attr, context)  # Only this gives it its own class.
    if isinstance(location, ir.FileLineColLoc) and location.filename == UNNAMED_FILE and location.start_line:
        message = f"{name}:{location.start_line}:{location.start_col}: {cause}"
        lines = text.split("\n") if text else []
        if location.start_line <= len(lines):
            message += f"\n    {lines[location.start_line - 1].strip():.160}"
        return message
    source = source_of(location, name)
    return f"{name}, at the op from {source}: {cause}" if source.file else f"{name}: {cause}"

"""MLIR's dialects: how each op is spelled, when it is valid, and what it means. Importing this registers them all."""

from __future__ import annotations

from typing import NamedTuple

from shardwright.core.ir import Op
from shardwright.core.ir.program import everything
from shardwright.mlir.asm.parser import parse
from shardwright.mlir.asm.places import Document, Invalid, refusal
from shardwright.mlir.asm.printer import write
from shardwright.mlir.asm.syntax import CUSTOM, SYNTAX, Scope
from shardwright.mlir.dialects import arith, control, linalg, memref, scf, shard, tensor, tosa, vector  # noqa: F401


class Loaded(NamedTuple):
    module: Op
    spelling: str  # "mesh" if the text has that dialect, and else "shard"


def load(document: Document) -> Loaded:
    """Parse and verify."""
    module, prefixes = parse(document)
    verify(module, Scope({}, {}, (), set()))
    return Loaded(module, "mesh" if "mesh" in prefixes else "shard")


def dump(module: Op, spelling: str = "shard", generic: bool = False) -> str:
    if spelling == "shard":
        if partial := next((op for op in everything(module) if op.attr("partial_axes")), None):
            raise refusal(partial, "LLVM 22 has no partial shardings. Partition first, or write the mesh spelling.")
        if older := next((op for op in everything(module) if op.attr(CUSTOM)), None):
            raise refusal(older, "this form is LLVM 20's. Write it as LLVM 21 does, or write the mesh spelling.")
        return write(module, generic, {})
    return write(module, generic, shard.AS_MESH).replace("!shard.sharding", "!mesh.sharding")


def verify(op: Op, scope: Scope) -> None:
    if (syntax := SYNTAX.get(op.name)) and syntax.verify:
        try:
            syntax.verify(op, scope)
        except Invalid as error:
            raise refusal(op, f"{op.name}: {error}") from None
    for region in op.regions:
        symbols = {**scope.symbols, **control.symbols(op)} if op.name.endswith(".module") else scope.symbols
        inner = scope._replace(symbols=symbols, around=(*scope.around, op))
        for child in region.ops:
            verify(child, inner)
    for result in op.results:
        scope.makers[result] = op

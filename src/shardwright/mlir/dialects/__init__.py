"""MLIR's dialects: how each op is spelled, when it is valid, and what it means. Importing this registers them all.

>>> loaded = load(Document("in.mlir", '%c = "index.constant"() <{value = 2 : index}> : () -> index'))
>>> print(dump(loaded.module), end="")
module {
  %0 = index.constant 2
}
"""

from __future__ import annotations

from typing import NamedTuple

# Each of these registers its ops.
import shardwright.mlir.dialects.arith
import shardwright.mlir.dialects.linalg
import shardwright.mlir.dialects.memref
import shardwright.mlir.dialects.scf
import shardwright.mlir.dialects.tensor
import shardwright.mlir.dialects.tosa
import shardwright.mlir.dialects.vector  # noqa: F401
from shardwright.core.ir import Op
from shardwright.core.ir.program import walk_all
from shardwright.mlir.asm.parser import parse
from shardwright.mlir.asm.places import Document, Invalid, error_at
from shardwright.mlir.asm.printer import format_module
from shardwright.mlir.asm.syntax import CUSTOM, SYNTAX, Scope
from shardwright.mlir.dialects.control import symbols
from shardwright.mlir.dialects.shard import AS_MESH


class Loaded(NamedTuple):
    module: Op
    spelling: str  # what the text calls the Shard dialect: "mesh" if it has that prefix, and else "shard"


def load(document: Document) -> Loaded:
    """Parse and verify a text."""
    parsed = parse(document)
    verify_module(parsed.module)
    return Loaded(parsed.module, "mesh" if "mesh" in parsed.dialects else "shard")


def dump(module: Op, spelling: str = "shard", generic: bool = False) -> str:
    """Return a module's text, with the Shard dialect in either of its spellings."""
    if spelling != "shard":
        return format_module(module, generic, AS_MESH).replace("!shard.sharding", "!mesh.sharding")
    _refuse_older_forms(module)
    return format_module(module, generic, {})


def _refuse_older_forms(module: Op) -> None:
    """Refuse what only the mesh spelling can say."""
    ops = list(walk_all(module))
    for op in ops:
        if op.attr("partial_axes"):
            raise error_at(op, "LLVM 22 has no partial shardings. Partition first, or write the mesh spelling.")
    for op in ops:
        if op.attr(CUSTOM):
            raise error_at(op, "this form is LLVM 20's. Write it as LLVM 21 does, or write the mesh spelling.")


def verify_module(module: Op) -> None:
    _verify(module, Scope(symbols={}, defining_ops={}, parents=(), verified=set()))


def _verify(op: Op, scope: Scope) -> None:
    """Verify an op, and then the ops inside it."""
    syntax = SYNTAX.get(op.name)
    if syntax and syntax.verify:
        try:
            syntax.verify(op, scope)
        except Invalid as error:
            raise error_at(op, f"{op.name}: {error}") from None
    for region in op.regions:
        inner = scope._replace(parents=(*scope.parents, op))
        if op.name.endswith(".module"):
            inner = inner._replace(symbols={**scope.symbols, **symbols(op)})
        for child in region.ops:
            _verify(child, inner)
    for result in op.results:
        scope.defining_ops[result] = op

"""What these rules share.

The docstring of a rule says which dimensions of its op can be split, and at what cost. docs/ops.md is made from them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from shardwright.core import rules
from shardwright.core.ir import Op, Value
from shardwright.core.ir.types import is_float
from shardwright.core.rules import Index, Rule
from shardwright.mlir.asm.builder import Extent
from shardwright.mlir.asm.syntax import SYNTAX, assemble, mixed_list
from shardwright.mlir.dialects.structured import CAPTURES
from shardwright.mlir.shard.builder import ElementwiseOp, GridBuilder

# What the `local` function of one of these rules gets.
Local = rules.Local[GridBuilder]


def others_whole(op: Op, *first: Sequence[Index]) -> list[Sequence[Index]]:
    """Return the indices of all operands, given those of the first few. The others are not split."""
    return [*first, *([None] * operand.rank for operand in op.operands[len(first) :])]


def elementwise_rule(op: Op, operands: Sequence[Sequence[Index]], loops: Sequence[Index]) -> Rule:
    """For an op that can run on halos as on any other element."""
    if not is_float(op.results[0].dtype) and ("div" in op.name or "rem" in op.name):
        return Rule(operands, [loops])  # Past an edge, a halo may hold a divisor of zero.

    def emit_and_note(local: Local) -> Sequence[Value]:
        (result,) = local.emit()
        local.b.elementwise[result] = ElementwiseOp(local.b.ops[-1], operands)
        return [result]

    return Rule(operands, [loops], emit_and_note)


def local_list(local: Local, name: str) -> list[Extent]:
    """Return one of the op's lists such as `[0, %i]`, with this device's values in it."""
    return mixed_list(_on_tiles(local), name)


def emit_changed(local: Local, **changes: object) -> Sequence[Value]:
    """Emit the op on its tiles, with some of its attributes, lists and groups of operands replaced."""
    op = _on_tiles(local)
    syntax = SYNTAX[op.name]
    groups: Mapping[str, object] = {
        name: mixed_list(op, name) if syntax.groups[name] == "mixed" else values
        for name, values in syntax.split(op).items()
    }
    operands, attrs = assemble(op.name, {**dict(op.attrs), **groups, **changes})
    captures = local.tiles[len(op.operands) :]
    return local.b.emit(op.name, (*operands, *captures), local.types, attrs, op.regions)


def _on_tiles(local: Local) -> Op:
    """The op with tiles as its operands, but without those that its regions capture."""
    own_count = len(local.tiles) - local.op.attr(CAPTURES, 0)
    return local.op.with_operands(local.tiles[:own_count])

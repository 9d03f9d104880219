"""What these rules share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shardwright.core import rules
from shardwright.core.ir import Op, Value
from shardwright.core.ir.types import is_float
from shardwright.core.rules import Index, Rule
from shardwright.mlir.asm.syntax import SYNTAX, assemble, mixed_list
from shardwright.mlir.dialects.structured import CAPTURES
from shardwright.mlir.shard.builder import GridBuilder

# What the `local` function of one of these rules gets.
Local = rules.Local[GridBuilder]


def and_whole(op: Op, *first: Sequence[Index]) -> list[Sequence[Index]]:
    """The indices of all operands, from those of the first few."""
    return [*first, *([None] * v.rank for v in op.operands[len(first) :])]


def elementwise(op: Op, operands: Sequence[Sequence[Index]], loops: Sequence[Index]) -> Rule:
    """For an op that can run on halos as on any other element. Past an edge they may hold a divisor of zero."""
    divides = not is_float(op.results[0].dtype) and ("div" in op.name or "rem" in op.name)

    def noted(local: Local) -> Sequence[Value]:
        b, (result,) = local.b, local.emit()
        b.elementwise[result] = b.ops[-1], operands
        return [result]

    return Rule(operands, [loops], None if divides else noted)


def fields(local: Local) -> dict[str, Any]:
    """The op on its tiles, as its groups of operands and its attributes."""
    op = local.op.with_operands(local.tiles[: len(local.tiles) - local.op.attr(CAPTURES, 0)])
    syntax = SYNTAX[op.name]
    groups = {k: mixed_list(op, k) if syntax.groups[k] == "mixed" else vs for k, vs in syntax.split(op).items()}
    return dict(op.attrs) | groups


def emit(local: Local, given: dict[str, Any]) -> Sequence[Value]:
    """The op again, from its `fields`."""
    op, (operands, attrs) = local.op, assemble(local.op.name, given)
    captures = local.tiles[len(local.tiles) - op.attr(CAPTURES, 0) :]
    return local.b.emit(op.name, (*operands, *captures), local.types, attrs, op.regions)

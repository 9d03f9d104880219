"""What these rules share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shardwright.asm.syntax import SYNTAX, assembled, mixed
from shardwright.dialects.structured import CAPTURES
from shardwright.grid.builder import GridBuilder
from shardwright.ir import Op, Value
from shardwright.rules.local import Local
from shardwright.rules.rule import Index


def builder(local: Local) -> GridBuilder:
    assert isinstance(local.b, GridBuilder)
    return local.b


def and_whole(op: Op, *first: Sequence[Index]) -> list[Sequence[Index]]:
    """The indices of all operands, from those of the first few."""
    return [*first, *([None] * v.rank for v in op.operands[len(first) :])]


def fields(local: Local) -> dict[str, Any]:
    """The op on its tiles, as its groups of operands and its attributes."""
    op = local.op.with_operands(local.tiles[: len(local.tiles) - local.op.attr(CAPTURES, 0)])
    syntax = SYNTAX[op.name]
    groups = {k: mixed(op, k) if syntax.groups[k] == "mixed" else vs for k, vs in syntax.split(op).items()}
    return dict(op.attrs) | groups


def emit(local: Local, given: dict[str, Any]) -> Sequence[Value]:
    """The op again, from its `fields`."""
    op, (operands, attrs) = local.op, assembled(local.op.name, given)
    captures = local.tiles[len(local.tiles) - op.attr(CAPTURES, 0) :]
    return local.b.emit(op.name, (*operands, *captures), local.types, attrs, op.regions)

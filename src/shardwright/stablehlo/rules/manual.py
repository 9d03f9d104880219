"""What users write for single devices: a `shard_map` over all axes, and collectives."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from shardwright.core.ir import Op, Value
from shardwright.core.ir.collectives import TRANSFERS
from shardwright.core.rules import Index, Loop, Pinned, Rule, rule
from shardwright.stablehlo.device import WRITTEN_COLLECTIVES, Local

# The attributes that name a dimension which a collective cuts or joins.
_CHANGED_DIMS = ("all_gather_dim", "scatter_dimension", "split_dimension", "concat_dimension")


@rule("sdy.manual_computation")
def manual_computation(op: Op) -> Rule:
    """Over all axes, as its specs say: the region is per-device already, and passes through."""
    operands = [[None] * value.rank for value in op.operands]
    results = [[None] * value.rank for value in op.results]
    pinned = Pinned(op.attr("in_shardings"), op.attr("out_shardings"))
    return Rule(operands, results, lambda local: local.b.inline(local.op.regions[0], local.tiles), pinned=pinned)


@rule(*WRITTEN_COLLECTIVES)
def written_collective(op: Op) -> Rule:
    """In a `shard_map` over some axes, the others split each dimension that the collective does not cut or join."""
    changed = {op.attr(name) for name in _CHANGED_DIMS}
    tensors = [_indices(value, changed) for value in op.operands]
    return Rule(tensors, tensors, _emit_on_tiles, writes=0)


def ragged_all_to_all(op: Op) -> Rule:
    """It moves rows, so the free axes may split what is in a row."""
    rows = _indices(op.result, {0})
    return Rule([rows, rows, *[[None]] * (len(op.operands) - 2)], [rows], _emit_on_tiles, writes=0)


def _indices(value: Value, whole: Iterable[int]) -> list[Index]:
    return [None if dim in whole else Loop(size) for dim, size in enumerate(value.shape)]


def _emit_on_tiles(local: Local) -> Sequence[Value]:
    share = _bytes(local.tiles[: len(local.types)]) / max(_bytes(local.op.operands[: len(local.types)]), 1)
    transfers = [sent._replace(operand_bytes=sent.operand_bytes * share) for sent in local.op.attr(TRANSFERS)]
    return local.emit(**{TRANSFERS: tuple(transfers)})


def _bytes(values: Iterable[Value]) -> float:
    return sum(value.type.bytes for value in values)

"""Collectives, as a per-device program has them.

The partitioner's own are `sw.all_gather`, `sw.all_reduce`, `sw.reduce_scatter`, `sw.all_to_all` and `sw.permute`. Each
has the attribute `axes`, and numbers the members of a group as tiles are numbered. A permute's `pairs` are a `Table`
of senders and receivers. A dialect's op that communicates, such as a collective that the user wrote, says what it sends
in the attribute `sw.transfers`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shardwright.core.ir.program import Op
from shardwright.core.sharding import Axes, count

KINDS = ("all_gather", "all_reduce", "reduce_scatter", "all_to_all", "permute")
COLLECTIVES = {f"sw.{kind}": kind for kind in KINDS}

TRANSFERS = "sw.transfers"
OVERLAPS = "sw.overlaps"  # on a collective: the flops that run beside it


class Transfer(NamedTuple):
    """One collective among groups of `members` devices that lie along `axes`. Each brings `operand_bytes`."""

    kind: str
    axes: Axes
    members: int
    operand_bytes: float


def transfers_of(op: Op) -> Sequence[Transfer]:
    """Empty for an op that does not communicate."""
    if op.name not in COLLECTIVES:
        return op.attr(TRANSFERS, ())
    axes = op.attr("axes")
    return [Transfer(COLLECTIVES[op.name], axes, count(axes), op.operands[0].type.bytes)]

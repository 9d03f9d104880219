"""Gather and scatter. Each has a plain rule, in `indexing`, and one that moves rows, in `routed`."""

from __future__ import annotations

from shardwright.core.ir import Op, traits
from shardwright.core.rules import Rule, rule
from shardwright.stablehlo.rules.indexing import plain_gather, plain_scatter
from shardwright.stablehlo.rules.routed import routed_gather, routed_scatter


@rule("stablehlo.gather", traits=[traits.COPIES_ELEMENTS])
def gather(op: Op) -> list[Rule]:
    """Dimensions of the indices and those taken whole, for nothing; an indexed one leaves a partial sum. Where the same
    axes split it and the indices, rows can be routed: fetched from their owners by all-to-alls."""
    plain = plain_gather(op)
    return [plain, *routed_gather(op, plain)]


@rule("stablehlo.scatter", traits=[traits.UPDATES_IN_PLACE])
def scatter(op: Op) -> list[Rule]:
    """The operand's dimensions, for nothing; the updates' rows leave a partial value, if the combiner reduces. Updates
    that reduce, subtract or overwrite can be routed: sent to the owners of their rows by all-to-alls."""
    plain = plain_scatter(op)
    return [plain, *routed_scatter(op, plain)]

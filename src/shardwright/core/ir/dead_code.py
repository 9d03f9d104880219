"""Remove the ops that no result needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from shardwright.core.ir.program import CONTROL_FLOW, Op, Region, Value


def without_dead_ops(region: Region, needed: Iterable[Value] = (), stays: Callable[[Op], bool] | None = None) -> Region:
    """What the region returns is live, and so are the values `needed` and the ops with effects.

    In MLIR's own dialects any region may use values from around it, and effects are the dialect's to know. There,
    `stays` says which ops cannot go.
    """
    return _live_part(region, set(needed), stays)


def _live_part(region: Region, used: set[Value], stays: Callable[[Op], bool] | None) -> Region:
    """`used` collects what the live ops read, also from around the region. What is all live stays the same object."""
    used.update(region.returns)
    backwards = []
    for op in reversed(region.ops):
        if used.isdisjoint(op.results) and not (stays(op) if stays else op.has_effects):
            continue
        if op.regions and (stays or op.name in CONTROL_FLOW):
            regions = tuple(_live_part(inner, used, stays) for inner in op.regions)
            op = op if regions == op.regions else op.with_regions(regions)
        used.update(op.operands)
        backwards.append(op)
    ops = tuple(reversed(backwards))
    return region if ops == region.ops else region.with_ops(ops)

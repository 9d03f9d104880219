"""Cumulative sums, products and extrema.

Along a split dimension each device accumulates its own tile. It then gathers every tile's total, and combines those of
the tiles that come earlier into its results.
"""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.core.ir import Dense, Op, Value
from shardwright.core.ir.types import identity, with_item
from shardwright.core.rules import Loop, Rule, rule
from shardwright.core.sharding import Axes
from shardwright.stablehlo.builder import Operand
from shardwright.stablehlo.device import DeviceBuilder, Local
from shardwright.stablehlo.rules.regions import apply_elementwise, is_elementwise, reduction_of
from shardwright.stablehlo.rules.views import VIEWS
from shardwright.stablehlo.rules.windows import padding_of


def cumulative_window_rule(op: Op) -> Rule | None:
    """The rule of a `reduce_window` whose window reaches from each element to one end of one dimension."""
    dim = _cumulative_dim(op)
    if dim is None:
        return None
    x, init = op.operands
    (body,) = op.regions
    reduction = reduction_of(body, [x])
    if not is_elementwise(body) or (reduction and init.known != identity(reduction, x.dtype)):
        return None
    backward = padding_of(op, x.rank)[dim][0] == 0
    loops = [Loop(size, moves=d == dim) for d, size in enumerate(x.shape)]
    return Rule([loops, []], [loops], lambda local: _emit_window(local, dim, loops[dim], backward), reads=(2,))


def _cumulative_dim(op: Op) -> int | None:
    """The one dimension that the window covers whole and that is padded at one end to match, if there is such."""
    x = op.operands[0]
    if len(op.results) > 1 or op.attr(VIEWS) or op.result.type != x.type:
        return None
    for name in ("window_strides", "base_dilations", "window_dilations"):
        if any(step != 1 for step in op.attr(name, ())):
            return None
    extents = op.attr("window_dimensions")
    wide = [d for d, extent in enumerate(extents) if extent > 1]
    if len(wide) != 1:
        return None
    (dim,) = wide
    padding = padding_of(op, x.rank)
    if extents[dim] != x.shape[dim] or sorted(padding[dim]) != [0, x.shape[dim] - 1]:
        return None
    pads_others = any(any(edges) for d, edges in enumerate(padding) if d != dim)
    return None if pads_others else dim


def _emit_window(local: Local, dim: int, loop: Loop, backward: bool) -> Sequence[Value]:
    axes = local.axes(loop)
    if not axes:
        return local.emit()
    b = local.b
    tile, init = local.tiles
    (body,) = local.op.regions
    size = local.size(loop)
    edges = [(0, 0)] * tile.rank
    if backward:
        tile = b.mask_padding(tile, dim, axes, loop.size, init)
        edges[dim] = (0, size - 1)
    else:
        edges[dim] = (size - 1, 0)
    extents = with_item(local.op.attr("window_dimensions"), dim, size)
    (own,) = local.emit([tile, init], window_dimensions=extents, padding=Dense.ints(edges))

    totals = b.all_gather(b.window(own, dim, 0 if backward else size - 1, 1), axes, dim)
    (earlier,) = b.reduce([_mask_later_tiles(b, totals, dim, axes, backward, init)], [init], (dim,), body)
    earlier = b.broadcast(earlier, own.shape, [d for d in range(own.rank) if d != dim])
    return apply_elementwise(b, body, [own, earlier] if backward else [earlier, own])


def _mask_later_tiles(b: DeviceBuilder, totals: Value, dim: int, axes: Axes, backward: bool, fill: Operand) -> Value:
    """`totals` has a row for each tile along `dim`. Keep those that are accumulated before this device's tile."""
    is_earlier = b.compare(b.positions((), totals.shape[dim]), "GT" if backward else "LT", b.axis_index(axes))
    return b.select_along(dim, is_earlier, totals, fill)


@rule("chlo.scan")
def running_sum(op: Op) -> list[Rule]:
    """A cumulative sum, as JAX lowers it for GPUs: other dimensions, for nothing; the summed one for a row a device."""
    if not _is_running_sum(op):
        return []
    dim = op.attr("dimension")
    loops = [Loop(size, moves=d == dim) for d, size in enumerate(op.operands[0].shape)]
    tensors = [loops, [loop for d, loop in enumerate(loops) if d != dim]]
    return [Rule(tensors, tensors, lambda local: _emit_running_sum(local, dim, loops[dim]), reads=(2,))]


def _is_running_sum(op: Op) -> bool:
    """Whether a scan adds its one input to its one carry, and gives the sum as both output and carry."""
    (body,) = op.regions
    if len(op.operands) != 2 or [inner.name for inner in body.ops] != ["stablehlo.add"]:
        return False
    (add,) = body.ops
    return set(add.operands) == set(body.args) and body.returns == (add.result, add.result)


def _emit_running_sum(local: Local, dim: int, loop: Loop) -> Sequence[Value]:
    b = local.b
    op = local.op
    tile, init = local.tiles
    axes = local.axes(loop)
    body = b.region([init.type] * 2, lambda b, x, y: [b.binary("add", x, y)] * 2)
    tile = b.mask_padding(tile, dim, axes, loop.size, 0)
    start = b.full(0, init.type) if axes else init
    sums, total = b.emit(op.name, (tile, start), local.types, op.attrs_with(scan_dim_size=None), (body,))
    if not axes:
        return sums, total

    totals = b.stack(total, axes)
    earlier_totals = _mask_later_tiles(b, totals, 0, axes, op.attr("is_reverse"), 0)
    earlier = b.add(init, b.reduce_with(earlier_totals, (0,), "sum"))
    total = b.add(init, b.reduce_with(totals, (0,), "sum"))
    earlier = b.broadcast(earlier, sums.shape, [d for d in range(sums.rank) if d != dim])
    return b.add(sums, earlier), total

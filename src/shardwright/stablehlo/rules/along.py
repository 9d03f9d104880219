"""Ops along a split dimension that need only a local step and a small global one: cumulative ops and top-k."""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.core.ir import Dense, Op, Struct, Type, Value
from shardwright.core.ir.types import bits, identity, is_float, replaced
from shardwright.core.rules import Loop, Rule, parallel, rule
from shardwright.stablehlo.device import Local
from shardwright.stablehlo.rules.convolution import padding_of
from shardwright.stablehlo.rules.regions import apply, is_elementwise, reduction_of
from shardwright.stablehlo.rules.views import VIEWS


def cumulative(op: Op) -> Rule | None:
    """The rule of a `reduce_window` whose window reaches from each element to one end of one dimension."""
    x, extents, (body,) = op.operands[0], op.attr("window_dimensions"), op.regions
    along, padding = [d for d, extent in enumerate(extents) if extent > 1], padding_of(op, x.rank)
    unit = all(
        step == 1 for name in ("window_strides", "base_dilations", "window_dilations") for step in op.attr(name, ())
    )
    if len(op.results) > 1 or len(along) != 1 or not unit or op.attr(VIEWS) or op.result.type != x.type:
        return None
    (dim,), kind = along, reduction_of(body, [x])
    size, backward = x.shape[dim], padding[dim][0] == 0
    others = [edges for d, edges in enumerate(padding) if d != dim]
    if (
        extents[dim] != size
        or sorted(padding[dim]) != [0, size - 1]
        or any(map(any, others))
        or not is_elementwise(body)
    ):
        return None
    if kind and op.operands[1].known != identity(kind, x.dtype):
        return None
    loops = [Loop(n, moves=d == dim) for d, n in enumerate(x.shape)]

    def scan(local: Local) -> Sequence[Value]:
        b, (tile, init), axes, n = local.b, local.tiles, local.axes(loops[dim]), local.size(loops[dim])
        if not axes:
            return local.emit()
        tile = b.mask_padding(tile, dim, axes, size, init) if backward else tile
        edges = [((0, n - 1) if backward else (n - 1, 0)) if d == dim else (0, 0) for d in range(x.rank)]
        (mine,) = local.emit([tile, init], window_dimensions=replaced(extents, dim, n), padding=Dense.ints(edges))
        totals = b.all_gather(b.window(mine, dim, 0 if backward else n - 1, 1), axes, dim)
        counted = b.compare(b.positions((), totals.shape[dim]), "GT" if backward else "LT", b.axis_index(axes))
        (rest,) = b.reduce([b.select_along(dim, counted, totals, init)], [init], (dim,), body)
        rest = b.broadcast(rest, mine.shape, (d for d in range(x.rank) if d != dim))
        return apply(b, body, [mine, rest] if backward else [rest, mine])

    return Rule([loops, []], [loops], scan, reads=(2,))


@rule("chlo.scan")
def running_sum(op: Op) -> list[Rule]:
    """A cumulative sum, as JAX lowers it for GPUs: other dimensions, for nothing; the summed one for a row a device."""
    (body,), dim, backward = op.regions, op.attr("dimension"), op.attr("is_reverse")
    adds = [inner.name for inner in body.ops] == ["stablehlo.add"] and set(body.ops[0].operands) == set(body.args)
    if len(op.operands) != 2 or not adds or body.returns != body.ops[0].results * 2:
        return []
    loops = [Loop(n, moves=d == dim) for d, n in enumerate(op.operands[0].shape)]
    others = [d for d in range(len(loops)) if d != dim]

    def scan(local: Local) -> Sequence[Value]:
        b, (tile, init), axes = local.b, local.tiles, local.axes(loops[dim])
        step = b.region([init.type] * 2, lambda b, x, y: [b.binary("add", x, y)] * 2)
        operands = (b.mask_padding(tile, dim, axes, loops[dim].size, 0), b.full(0, init.type) if axes else init)
        sums, last = b.emit(op.name, operands, local.types, op.attrs_with(scan_dim_size=None), (step,))
        if not axes:
            return sums, last
        totals = b.stack(last, axes)
        counted = b.compare(b.positions((), totals.shape[0]), "GT" if backward else "LT", b.axis_index(axes))
        before, every = (
            b.add(init, b.reduce_with(x, (0,), "sum")) for x in (b.select_along(0, counted, totals, 0), totals)
        )
        return b.add(sums, b.broadcast(before, sums.shape, others)), every

    tensors = [loops, [loops[d] for d in others]]
    return [Rule(tensors, tensors, scan, reads=(2,))]


_PICK = Struct("stablehlo.gather", ())


@rule("chlo.top_k")
def top_k(op: Op) -> Rule:
    """Leading dimensions, for nothing; the last by gathering each device's best k."""
    (x,), k = op.operands, op.attr("k")
    last, batch = x.rank - 1, parallel(x.shape[:-1])
    along = Loop(x.shape[-1], moves=True)

    def best(local: Local, values: Value, n: int) -> Sequence[Value]:
        types = [values.type.with_dim(last, n), local.types[1].with_dim(last, n)]
        return local.emit([values], types, k=n)

    def among_the_best(local: Local) -> Sequence[Value]:
        b, (tile,), axes, n = local.b, local.tiles, local.axes(along), local.size(along)
        if not axes:
            return local.emit()
        # Padding gets the least value there is, and loses ties by coming last. For floats that is a negative NaN,
        # which not all of the narrow ones have.
        if is_float(x.dtype):
            tile = b.convert(tile, "f32") if bits(x.dtype) < 16 else tile
            least = b.bitcast(b.full(-1, Type((), f"i{bits(tile.dtype)}")), tile.dtype)
        else:
            least = b.full(identity("max", x.dtype) or 0, Type((), x.dtype))
        values, indices = best(local, b.mask_padding(tile, last, axes, along.size, least), min(k, n))
        indices = b.convert(b.add(indices, b.offset(axes, n)), indices.dtype)
        if bits(x.dtype) == 32:  # Both travel in one collective.
            pair = [b.reshape(v, (1, *v.shape)) for v in (b.op("bitcast_convert", (values,), indices.type), indices)]
            both = b.all_gather(b.concatenate(pair, 0), axes, last + 1)
            pattern, indices = (b.reshape(b.slice(both, 0, i, i + 1), both.shape[1:]) for i in range(2))
            values = b.op("bitcast_convert", (pattern,), Type(pattern.shape, x.dtype))
        else:
            values, indices = (b.all_gather(v, axes, last) for v in (values, indices))
        values, chosen = best(local, values, k)
        rows = tuple(range(last))
        numbers = _PICK.changed(
            collapsed_slice_dims=(last,),
            operand_batching_dims=rows,
            start_indices_batching_dims=rows,
            start_index_map=(last,),
            index_vector_dim=x.rank,
        )
        return b.convert(values, x.dtype), b.op(
            "gather", (indices, chosen), chosen.type, dimension_numbers=numbers, slice_sizes=(1,) * x.rank
        )

    return Rule([[*batch, along]], [[*batch, None]] * 2, among_the_best, reads=(4,))

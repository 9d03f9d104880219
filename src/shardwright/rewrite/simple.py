"""Rewrites of single ops into the forms that have rules."""

from __future__ import annotations

from collections.abc import Callable

from shardwright.ir import Builder, Op, Region, Type, Value
from shardwright.ir.program import CONTROL_FLOW
from shardwright.reshard.view import Line, View
from shardwright.rewrite.indices import Indices
from shardwright.rules.convolution import layouts
from shardwright.rules.indexing import Indexing
from shardwright.rules.regions import apply, is_elementwise
from shardwright.rules.views import VIEWS


def simplify(region: Region, makers: dict[Value, Op] | None = None) -> Region:
    b, makers = Builder(), {} if makers is None else makers
    for op in region.ops:
        if op.name in CONTROL_FLOW:
            op = op.with_regions(simplify(inner, makers) for inner in op.regions)
        for result in op.results:
            makers[result] = op
        b.location = op.location
        if op.name in _REWRITES and _REWRITES[op.name](b, op, Indices(makers)):
            last = b.ops[-1]
            b.ops[-1] = Op(last.name, last.operands, op.results, last.attrs, last.regions, op.location)
        else:
            b.ops.append(op)
    return Region(region.args, tuple(b.ops), region.returns)


def view(b: Builder, x: Value, seen: View) -> Value:
    return b.emit("sw.view", (x,), (x.type.with_shape(seen.shape),), ((VIEWS, (seen,)),))[0]


# Each ends with the op that gives the result, or returns None to leave the op as it is.


def _slice(b: Builder, op: Op, _: Indices) -> Value:
    bounds = map(op.attr, ("start_indices", "limit_indices", "strides"))
    return view(b, op.operands[0], View(tuple(map(Line.of, map(range, *bounds)))))


def _reverse(b: Builder, op: Op, _: Indices) -> Value:
    steps = [-1 if d in op.attr("dimensions") else 1 for d in range(op.result.rank)]
    return view(
        b, op.operands[0], View(tuple(Line.of(range(n)[::s]) for n, s in zip(op.result.shape, steps, strict=True)))
    )


def _pad(b: Builder, op: Op, _: Indices) -> Value:
    x, fill = op.operands
    lines = tuple(
        map(Line.padded, x.shape, *map(op.attr, ("edge_padding_low", "edge_padding_high", "interior_padding")))
    )
    if not View(lines).has_gaps:
        return view(b, x, View(lines))
    if fill.known is not None:
        return view(b, x, View(lines, fill.known))
    padded = view(b, x, View(lines))
    for dim, line in enumerate(lines):
        if line.has_gaps:
            real = view(b, b.full(True, Type(x.shape[dim : dim + 1], "i1")), View((line,), False))
            padded = b.select_along(dim, real, padded, fill)
    return padded


def _dynamic_slice(b: Builder, op: Op, _: Indices) -> Value | None:
    (x, *starts), lines = op.operands, []
    for start, size, whole in zip(starts, op.result.shape, x.shape, strict=True):
        if start.known is None:
            return None
        first = min(max(int(start.known), 0), whole - size)
        lines.append(Line.of(range(first, first + size)))
    return view(b, x, View(tuple(lines)))


def _fft(b: Builder, op: Op, _: Indices) -> Value:
    """One dimension at a time. An inverse runs in the opposite order, so that it starts where a transform ended."""
    (x,), lengths, kind = op.operands, op.attr("fft_length"), op.attr("fft_type").split()[-1].rstrip(">")
    dims = list(enumerate(lengths, x.rank - len(lengths)))
    for dim, length in dims if kind.startswith("I") else reversed(dims):
        last = dim == x.rank - 1
        type = Type(x.shape[:-1] + op.result.shape[-1:], op.result.dtype) if last else x.type
        x = b.op("sw.fft", (x,), type, kind=kind if last else kind.replace("R", ""), dimension=dim, length=length)
    return x


def _convolution(b: Builder, op: Op, _: Indices) -> Value | None:
    (x, kernel), reversal = op.operands, op.attr("window_reversal")
    if not isinstance(reversal, tuple) or not any(reversal):
        return None
    seen = View.whole(kernel.shape)
    for dim, backward in zip(layouts(op)[1].spatial, reversal, strict=True):
        seen = seen.with_line(dim, Line.of(range(kernel.shape[dim])[:: -1 if backward else 1]))
    return b.emit(op.name, (x, view(b, kernel, seen)), (op.result.type,), op.attrs_with(window_reversal=None))[0]


def _scatter(b: Builder, op: Op, indices: Indices) -> Value | None:
    """One block at a constant place, as in `a.at[5:9].add(u)`, is a slice and an update."""
    dims, (combine,) = Indexing(op), op.regions
    at = indices.constant(dims.indices) if dims.indices.type.size == len(dims.indexed) and not dims.batching else None
    if (
        at is None
        or len(op.results) > 1
        or not is_elementwise(combine)
        or combine.returns[0].dtype != dims.operand.dtype
    ):
        return _with_batching(b, op, indices)
    starts = dict.fromkeys(range(dims.operand.rank), 0) | dict(zip(dims.indexed, at.ravel().tolist(), strict=True))
    block = [range(starts[d], starts[d] + size) for d, size in enumerate(dims.sizes)]
    if not dims.block.type.size or any(
        r.start < 0 or r.stop > n for r, n in zip(block, dims.operand.shape, strict=True)
    ):
        return None
    old = view(b, dims.operand, View(tuple(map(Line.of, block))))
    (new,) = apply(b, combine, [old, b.reshape(dims.block, dims.sizes)])
    return b.op(
        "dynamic_update_slice", (dims.operand, new, *(b.full(r.start, Type((), "i64")) for r in block)), op.result.type
    )


def _with_batching(b: Builder, op: Op, indices: Indices) -> Value | None:
    """An index that only counts along a batch dimension, as in `x[arange(n), y]`, makes that a batching dimension."""
    dims, found = Indexing(op), dict[int, int]()
    for j, d in enumerate(dims.indexed):
        along = indices.counts_along(dims.indices, dims.vector, j) if d in dims.collapsed else None
        free = along in dims.batch and along not in (*dims.indices_batching, *found.values())
        if along is not None and free and dims.indices.shape[along] == dims.operand.shape[d]:
            found[d] = along
    kept = [j for j, d in enumerate(dims.indexed) if d not in found]
    if not found or not kept:
        return None
    whole = View.whole(dims.indices.shape)
    parts = [
        indices.part(dims.indices, dims.vector, j)
        or view(b, dims.indices, whole.with_line(dims.vector, Line.of(range(j, j + 1))))
        for j in kept
    ]
    pairs = sorted([*zip(dims.batching, dims.indices_batching, strict=True), *found.items()])
    collapsed, indexed = [d for d in dims.collapsed if d not in found], [dims.indexed[j] for j in kept]
    attrs = dims.attrs(dims.window, collapsed, [d for d, _ in pairs], [i for _, i in pairs], indexed, dims.vector)
    operands = [*op.operands[: dims.at], b.concatenate(parts, dims.vector), *op.operands[dims.at + 1 :]]
    return b.emit(op.name, operands, [v.type for v in op.results], op.attrs_with(**attrs), op.regions)[0]


_REWRITES: dict[str, Callable[[Builder, Op, Indices], Value | None]] = {
    "stablehlo.slice": _slice,
    "stablehlo.reverse": _reverse,
    "stablehlo.pad": _pad,
    "stablehlo.dynamic_slice": _dynamic_slice,
    "stablehlo.fft": _fft,
    "stablehlo.convolution": _convolution,
    "stablehlo.scatter": _scatter,
    "stablehlo.gather": _with_batching,
}

"""Rewrites of single ops into the forms that have rules."""

from __future__ import annotations

from collections.abc import Callable

from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.sharding.view import MAX_RUNS, Line, Run, View
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.marks import marked, marks_of
from shardwright.stablehlo.rewrites.constant_indices import Indices
from shardwright.stablehlo.rewrites.gather_scatter import gather, scatter
from shardwright.stablehlo.rules.convolution import layouts
from shardwright.stablehlo.rules.views import over, view


def simplify(region: Region, makers: dict[Value, Op] | None = None) -> Region:
    b, makers = StableHloBuilder(), {} if makers is None else makers
    for op in region.ops:
        if op.name in CONTROL_FLOW:
            op = op.with_regions(simplify(inner, makers) for inner in op.regions)
        for result in op.results:
            makers[result] = op
        b.location, first = op.location, len(b.ops)
        if op.name in _REWRITES and _REWRITES[op.name](b, op, Indices(makers)):
            last = b.ops[-1]
            b.ops[-1] = Op(last.name, last.operands, op.results, last.attrs, last.regions, op.location)
            b.ops[first:] = marked(b.ops[first:], marks_of(op))
        else:
            b.ops.append(op)
    return Region(region.args, tuple(b.ops), region.returns)


# Each ends with the op that gives the result, or returns None to leave the op as it is.


def _slice(b: StableHloBuilder, op: Op, _: Indices) -> Value:
    bounds = map(op.attr, ("start_indices", "limit_indices", "strides"))
    return view(b, op.operands[0], View(tuple(map(Line.of, map(range, *bounds)))))


def _reverse(b: StableHloBuilder, op: Op, _: Indices) -> Value:
    steps = [-1 if d in op.attr("dimensions") else 1 for d in range(op.result.rank)]
    return view(
        b, op.operands[0], View(tuple(Line.of(range(n)[::s]) for n, s in zip(op.result.shape, steps, strict=True)))
    )


def _pad(b: StableHloBuilder, op: Op, _: Indices) -> Value:
    x, fill = op.operands
    lines = tuple(
        map(Line.padded, x.shape, *map(op.attr, ("edge_padding_low", "edge_padding_high", "interior_padding")))
    )
    if not View(lines).has_gaps:
        return view(b, x, View(lines))
    if fill.known is not None:
        return view(b, x, View(lines, fill.known))
    return over(b, view(b, x, View(lines)), lines, fill)


def _dynamic_slice(b: StableHloBuilder, op: Op, _: Indices) -> Value | None:
    (x, *starts), lines = op.operands, []
    for start, size, whole in zip(starts, op.result.shape, x.shape, strict=True):
        if start.known is None:
            return None
        first = min(max(int(start.known), 0), whole - size)
        lines.append(Line.of(range(first, first + size)))
    return view(b, x, View(tuple(lines)))


def _fft(b: StableHloBuilder, op: Op, _: Indices) -> Value:
    """One dimension at a time. An inverse runs in the opposite order, so that it starts where a transform ended."""
    (x,), lengths, kind = op.operands, op.attr("fft_length"), op.attr("fft_type").split()[-1].rstrip(">")
    dims = list(enumerate(lengths, x.rank - len(lengths)))
    for dim, length in dims if kind.startswith("I") else reversed(dims):
        last = dim == x.rank - 1
        type = Type(x.shape[:-1] + op.result.shape[-1:], op.result.dtype) if last else x.type
        x = b.op("sw.fft", (x,), type, kind=kind if last else kind.replace("R", ""), dimension=dim, length=length)
    return x


def _convolution(b: StableHloBuilder, op: Op, _: Indices) -> Value | None:
    (x, kernel), reversal = op.operands, op.attr("window_reversal")
    if not isinstance(reversal, tuple) or not any(reversal):
        return None
    seen = View.whole(kernel.shape)
    for dim, backward in zip(layouts(op)[1].spatial, reversal, strict=True):
        seen = seen.with_line(dim, Line.of(range(kernel.shape[dim])[:: -1 if backward else 1]))
    return b.emit(op.name, (x, view(b, kernel, seen)), (op.result.type,), op.attrs_with(window_reversal=None))[0]


def _reshape(b: StableHloBuilder, op: Op, indices: Indices) -> Value | None:
    """A thin slice, repeated a few times, is how JAX pads with the edge's values."""
    name, broadcast = indices.maker(op.operands[0])
    if name != "broadcast_in_dim" or indices.maker(x := broadcast.operands[0])[0] != "slice":
        return None
    dims, shape = broadcast.attr("broadcast_dimensions"), op.result.shape
    for dim, times in enumerate(shape if len(shape) == x.rank else ()):
        repeats = dims == tuple(d + (d > dim) for d in range(x.rank)) and broadcast.result.shape == (
            *x.shape[: dim + 1],
            times,
            *x.shape[dim + 1 :],
        )
        if repeats and 2 * times < MAX_RUNS and x.type == op.result.type.with_dim(dim, 1):
            line = Line.make(times, [Run(range(i, i + 1), range(1)) for i in range(times)])
            return view(b, x, View.whole(x.shape).with_line(dim, line))
    return None


_REWRITES: dict[str, Callable[[StableHloBuilder, Op, Indices], Value | None]] = {
    "stablehlo.slice": _slice,
    "stablehlo.reverse": _reverse,
    "stablehlo.pad": _pad,
    "stablehlo.dynamic_slice": _dynamic_slice,
    "stablehlo.fft": _fft,
    "stablehlo.convolution": _convolution,
    "stablehlo.scatter": scatter,
    "stablehlo.gather": gather,
    "stablehlo.reshape": _reshape,
}

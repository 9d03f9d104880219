"""Rewrite single ops into the forms that have rules. Most become views.

A *pattern* appends the ops that replace one op, the last of which gives the result, and returns that result. Or it
appends nothing and returns None, and the op stays as it is.
"""

from __future__ import annotations

from collections.abc import Callable

from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.sharding.view import MAX_RUNS, Line, Run, View
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.marks import marks_of, with_marks
from shardwright.stablehlo.rewrites.constant_indices import Producers
from shardwright.stablehlo.rewrites.gather_scatter import simplify_gather, simplify_scatter
from shardwright.stablehlo.rules.convolution import dimension_numbers_of
from shardwright.stablehlo.rules.views import emit_view, fill_gaps


def simplify(region: Region) -> Region:
    return _simplify(region, {})


def _simplify(region: Region, producers: dict[Value, Op]) -> Region:
    """`producers` collects the ops as they were before this pass, those around the region too."""
    b = StableHloBuilder()
    for op in region.ops:
        if op.regions:
            op = op.map_control_flow(lambda inner: _simplify(inner, producers))
        for result in op.results:
            producers[result] = op
        if op.name not in _PATTERNS or not _replace(b, op, producers):
            b.ops.append(op)
    return region.with_ops(b.ops)


def _replace(b: StableHloBuilder, op: Op, producers: Producers) -> bool:
    """Whether the op's pattern applied. The replacement takes over the op's results and marks."""
    first = len(b.ops)
    b.location = op.location
    if _PATTERNS[op.name](b, op, producers) is None:
        return False
    b.ops[-1] = b.ops[-1].with_results(op.results)
    if marks := marks_of(op):
        b.ops[first:] = with_marks(b.ops[first:], marks)
    return True


def _slice_to_view(b: StableHloBuilder, op: Op, _: Producers) -> Value:
    ranges = map(range, op.attr("start_indices"), op.attr("limit_indices"), op.attr("strides"))
    return emit_view(b, op.operands[0], View.of(ranges))


def _reverse_to_view(b: StableHloBuilder, op: Op, _: Producers) -> Value:
    (x,) = op.operands
    return emit_view(b, x, _reversed_view(x.shape, op.attr("dimensions")))


def _reversed_view(shape: tuple[int, ...], dims: tuple[int, ...]) -> View:
    return View.of(range(size)[::-1] if dim in dims else range(size) for dim, size in enumerate(shape))


def _pad_to_view(b: StableHloBuilder, op: Op, _: Producers) -> Value:
    x, fill = op.operands
    lows = op.attr("edge_padding_low")
    highs = op.attr("edge_padding_high")
    padded = View(tuple(map(Line.padded, x.shape, lows, highs, op.attr("interior_padding"))))
    if not padded.has_gaps:
        return emit_view(b, x, padded)
    if fill.known is not None:
        return emit_view(b, x, View(padded.lines, fill.known))
    return fill_gaps(b, emit_view(b, x, padded), padded.lines, fill)


def _dynamic_slice_to_view(b: StableHloBuilder, op: Op, _: Producers) -> Value | None:
    """If its starts are constants."""
    x, *starts = op.operands
    ranges = []
    for start, size, whole in zip(starts, op.result.shape, x.shape, strict=True):
        if start.known is None:
            return None
        clamped = min(max(int(start.known), 0), whole - size)
        ranges.append(range(clamped, clamped + size))
    return emit_view(b, x, View.of(ranges))


def _split_fft(b: StableHloBuilder, op: Op, _: Producers) -> Value:
    """One dimension at a time. An inverse runs in the opposite order, so that it starts where a transform ended."""
    (x,) = op.operands
    lengths = op.attr("fft_length")
    kind = op.attr("fft_type").split()[-1].rstrip(">")  # FFT, IFFT, RFFT or IRFFT
    steps = list(enumerate(lengths, x.rank - len(lengths)))
    if not kind.startswith("I"):
        steps.reverse()
    for dim, length in steps:
        if dim == x.rank - 1:  # Only the last dimension can be real on one side.
            type = Type(x.shape[:-1] + op.result.shape[-1:], op.result.dtype)
            x = b.op("sw.fft", (x,), type, kind=kind, dimension=dim, length=length)
        else:
            x = b.op("sw.fft", (x,), x.type, kind=kind.replace("R", ""), dimension=dim, length=length)
    return x


def _reverse_kernel(b: StableHloBuilder, op: Op, producers: Producers) -> Value | None:
    """A convolution that reverses its window becomes one with a reversed kernel."""
    x, kernel = op.operands
    reversal = op.attr("window_reversal")
    if not isinstance(reversal, tuple) or not any(reversal):
        return None
    _, kernel_dims, _ = dimension_numbers_of(op)
    dims = tuple(dim for dim, is_reversed in zip(kernel_dims.spatial, reversal, strict=True) if is_reversed)
    kernel = emit_view(b, kernel, _reversed_view(kernel.shape, dims))
    return b.emit(op.name, (x, kernel), (op.result.type,), op.attrs_with(window_reversal=None))[0]


def _repeated_edge_to_view(b: StableHloBuilder, op: Op, producers: Producers) -> Value | None:
    """`reshape(broadcast(slice))` that repeats a thin slice a few times is how JAX pads with the edge's values."""
    broadcast = producers.get(op.operands[0])
    if broadcast is None or broadcast.name != "stablehlo.broadcast_in_dim":
        return None
    (edge,) = broadcast.operands
    if edge not in producers or producers[edge].name != "stablehlo.slice" or edge.rank != op.result.rank:
        return None
    for dim, times in enumerate(op.result.shape):
        is_thin = edge.type == op.result.type.with_dim(dim, 1)
        # The runs of both edges and of what lies between them must fit one line.
        if is_thin and 2 * times < MAX_RUNS and _inserts_dim(broadcast, dim + 1, times):
            line = Line.make(times, [Run(range(i, i + 1), range(1)) for i in range(times)])
            return emit_view(b, edge, View.whole(edge.shape).with_line(dim, line))
    return None


def _inserts_dim(broadcast: Op, position: int, size: int) -> bool:
    """Whether all that it does is to add a dimension of `size` at `position`."""
    shape = broadcast.operands[0].shape
    others = tuple(dim for dim in range(len(shape) + 1) if dim != position)
    expanded = (*shape[:position], size, *shape[position:])
    return broadcast.attr("broadcast_dimensions") == others and broadcast.result.shape == expanded


_PATTERNS: dict[str, Callable[[StableHloBuilder, Op, Producers], Value | None]] = {
    "stablehlo.slice": _slice_to_view,
    "stablehlo.reverse": _reverse_to_view,
    "stablehlo.pad": _pad_to_view,
    "stablehlo.dynamic_slice": _dynamic_slice_to_view,
    "stablehlo.fft": _split_fft,
    "stablehlo.convolution": _reverse_kernel,
    "stablehlo.scatter": simplify_scatter,
    "stablehlo.gather": simplify_gather,
    "stablehlo.reshape": _repeated_edge_to_view,
}

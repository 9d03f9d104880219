"""Fourier transforms. They arrive as `sw.fft`, along one dimension each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from shardwright.core.ir import Op, Type, Value
from shardwright.core.rules import Loop, Rule, rule
from shardwright.core.sharding import Axes, count
from shardwright.stablehlo.device import DeviceBuilder, Local
from shardwright.stablehlo.targets import Workaround


@rule("sw.fft")
def fft(op: Op) -> Rule:
    """Other dimensions, for nothing. The transformed one, if complex and a multiple of k^2, for three all-to-alls."""
    dim = op.attr("dimension")
    length = op.attr("length")
    is_real = op.attr("kind") in ("RFFT", "IRFFT")
    loops = [Loop(size, moves=d == dim, whole=d == dim and is_real) for d, size in enumerate(op.operands[0].shape)]

    def square_divides(counts: dict[Loop, int]) -> bool:
        return length % counts.get(loops[dim], 1) ** 2 == 0

    flops = 5 * op.result.type.size * math.log2(max(length, 2))
    return Rule([loops], [loops], partial(_emit_fft, loops[dim]), flops=flops, reads=(2,), allows=square_divides)


def _emit_fft(loop: Loop, local: Local) -> Sequence[Value]:
    b = local.b
    (type,) = local.types
    dim = local.op.attr("dimension")
    kind = local.op.attr("kind")
    axes = local.axes(loop)
    last = len(type.shape) - 1
    x = b.move_dim(local.tiles[0], dim, last)
    batch_shape = x.shape[:-1]
    if axes or b.target.needs(Workaround.FLAT_FFT):
        x = b.reshape(x, (math.prod(batch_shape), x.shape[-1]))
    if axes:
        y = _transform_across_devices(b, x, axes, kind)
    else:
        y = _transform_rows(b, x, kind, local.op.attr("length"), Type((*x.shape[:-1], type.shape[dim]), type.dtype))
    return [b.move_dim(b.reshape(y, (*batch_shape, type.shape[dim])), last, dim)]


def _transform_rows(b: DeviceBuilder, x: Value, kind: str, length: int, type: Type) -> Value:
    """Transform along the last dimension, on this device alone. The result has `type`."""
    if length == 1:
        return b.op("real", (x,), type) if kind == "IRFFT" else b.convert(x, type.dtype)
    shape = type.shape
    if x.shape[0] == 1 and b.target.needs(Workaround.FLAT_FFT):
        x = b.reshape(x, x.shape[1:])
        shape = shape[1:]
    y = b.op("fft", (x,), type.with_shape(shape), fft_length=(length,), fft_type=f"#stablehlo<fft_type {kind}>")
    return b.reshape(y, type.shape)


def _transform_across_devices(b: DeviceBuilder, x: Value, axes: Axes, kind: str) -> Value:
    """Cooley and Tukey's split of n = k * m: transforms of length k across devices, twiddles, then of length m."""
    k = count(axes)
    rows, m = x.shape

    def transpose_across_devices(x: Value) -> Value:
        """Each device gets one of k blocks of every tile, with the k tiles along the last dimension."""
        blocks = b.reshape(x, (rows, k, m // k))
        return b.move_dim(b.all_to_all(blocks, axes, 1, 1), 1, 2)

    columns = b.reshape(transpose_across_devices(x), (rows * m // k, k))
    columns = _transform_rows(b, columns, kind, k, columns.type)
    blocks = b.move_dim(b.reshape(columns, (rows, m // k, k)), 2, 1)
    x = b.reshape(b.all_to_all(blocks, axes, 1, 1), (rows, m))

    twiddles = _twiddles(b, axes, m, kind, x.dtype)
    x = b.multiply(x, b.broadcast(twiddles, x.shape, (1,)))
    x = _transform_rows(b, x, kind, m, x.type)
    # Device i now holds the outputs i, i + k, i + 2k and so on.
    return b.reshape(transpose_across_devices(x), (rows, m))


def _twiddles(b: DeviceBuilder, axes: Axes, m: int, kind: str, dtype: str) -> Value:
    """On device i, the n-th root of unity to the power i * j, for each j below `m`."""
    real_dtype = dtype.removeprefix("complex<").removesuffix(">")
    sign = 1 if kind == "IFFT" else -1
    powers = b.multiply(b.iota((m,), 0, "i64"), b.axis_index(axes))
    angles = b.multiply(b.convert(powers, real_dtype), sign * 2 * math.pi / (count(axes) * m))
    cosines = b.op("cosine", (angles,), angles.type)
    sines = b.op("sine", (angles,), angles.type)
    return b.op("complex", (cosines, sines), Type((m,), dtype))

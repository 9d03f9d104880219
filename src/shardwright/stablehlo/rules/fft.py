"""Fourier transforms. They arrive as `sw.fft`, along one dimension each."""

from __future__ import annotations

import math
from collections.abc import Sequence

from shardwright.core.ir import Op, Type, Value
from shardwright.core.rules import Loop, Rule, rule
from shardwright.core.sharding import Axes, count
from shardwright.stablehlo.device import DeviceBuilder, Local
from shardwright.stablehlo.targets import Workaround


@rule("sw.fft")
def fft(op: Op) -> Rule:
    """Other dimensions, for nothing. The transformed one, if complex and a multiple of k^2, for three all-to-alls."""
    (x,), dim, kind, length = op.operands, op.attr("dimension"), op.attr("kind"), op.attr("length")
    loops = [Loop(size, moves=d == dim, whole=d == dim and "R" in kind) for d, size in enumerate(x.shape)]

    def transform(local: Local) -> Sequence[Value]:
        b, axes, type = local.b, local.axes(loops[dim]), local.types[0]
        tile = b.move_dim(local.tiles[0], dim, x.rank - 1)
        shape = (*tile.shape[:-1], type.shape[dim])
        if axes or b.target.needs(Workaround.FLAT_FFT):
            tile = b.reshape(tile, (math.prod(tile.shape[:-1]), tile.shape[-1]))
        if axes:
            rows = _across(b, tile, axes, kind)
        else:
            rows = _rows(b, tile, kind, length, Type((*tile.shape[:-1], type.shape[dim]), type.dtype))
        return [b.move_dim(b.reshape(rows, shape), x.rank - 1, dim)]

    def square_divides(counts: dict[Loop, int]) -> bool:
        return length % counts.get(loops[dim], 1) ** 2 == 0

    flops = 5 * op.result.type.size * math.log2(max(length, 2))
    return Rule([loops], [loops], transform, flops=flops, reads=(2,), allows=square_divides)


def _rows(b: DeviceBuilder, x: Value, kind: str, length: int, type: Type) -> Value:
    """Transform along the last dimension, on this device alone."""
    if length == 1:
        return b.op("real", (x,), type) if kind == "IRFFT" else b.convert(x, type.dtype)
    flat = x.shape[0] == 1 and b.target.needs(Workaround.FLAT_FFT)
    x, result = b.reshape(x, x.shape[flat:]), type.with_shape(type.shape[flat:])
    return b.reshape(
        b.op("fft", (x,), result, fft_length=(length,), fft_type=f"#stablehlo<fft_type {kind}>"), type.shape
    )


def _across(b: DeviceBuilder, x: Value, axes: Axes, kind: str) -> Value:
    """Cooley and Tukey's split of n = k * m: transforms of length k across devices, twiddles, then of length m."""
    k, (rows, m) = count(axes), x.shape
    real = x.dtype.removeprefix("complex<").removesuffix(">")
    columns = b.reshape(b.move_dim(b.all_to_all(b.reshape(x, (rows, k, m // k)), axes, 1, 1), 1, 2), (rows * m // k, k))
    columns = b.move_dim(b.reshape(_rows(b, columns, kind, k, columns.type), (rows, m // k, k)), 2, 1)
    x = b.reshape(b.all_to_all(columns, axes, 1, 1), (rows, m))
    turns = b.multiply(b.iota((m,), 0, "i64"), b.axis_index(axes))
    angle = b.multiply(b.convert(turns, real), (2 if kind == "IFFT" else -2) * math.pi / (k * m))
    twiddle = b.op("complex", [b.op(name, (angle,), angle.type) for name in ("cosine", "sine")], Type((m,), x.dtype))
    x = _rows(b, b.multiply(x, b.broadcast(twiddle, x.shape, (1,))), kind, m, x.type)
    # Device i now holds the outputs i, i + k, i + 2k and so on.
    return b.reshape(b.move_dim(b.all_to_all(b.reshape(x, (rows, k, m // k)), axes, 1, 1), 1, 2), (rows, m))

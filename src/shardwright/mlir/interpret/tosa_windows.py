"""What TOSA's convolutions and pools compute. Each function takes the op and its operands."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np

from shardwright.core.ir import Op
from shardwright.core.ir.types import identity, is_float
from shardwright.mlir.asm.places import require
from shardwright.mlir.dialects.scalars import Array
from shardwright.mlir.dialects.tosa_windows import DEPTHWISE, Sliding, windows_of


def _accumulator(op: Op) -> str:
    require(not op.attr("quantization_info"), "its zero points are an attribute. Give them as operands.")
    if not is_float(op.result.dtype):
        return "i8"
    return "f8" if op.result.dtype == "f64" else "f4"


def _centered(x: Array, zero_points: tuple[Array, ...], dtype: str) -> Array:
    """Return `x` less the first of `zero_points`, if there is one."""
    return x.astype(dtype) - zero_points[0].astype(dtype) if zero_points else x.astype(dtype)


def _taps(x: Array, windows: list[Sliding], fill: float) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each position in the kernel, the element of the padded input that it meets for each output."""
    outputs = [window.outputs(size) for window, size in zip(windows, x.shape[1:-1], strict=True)]
    require(min(outputs) > 0, "its window is larger than its padded input.")
    padded = jnp.pad(x, [(0, 0), *[(window.low, window.high) for window in windows], (0, 0)], constant_values=fill)
    for position in product(*[range(window.taps) for window in windows]):
        slices = [slice(None)]
        for tap, window, count in zip(position, windows, outputs, strict=True):
            start = tap * window.dilation
            slices.append(slice(start, start + (count - 1) * window.stride + 1, window.stride))
        yield position, padded[tuple(slices)]


def _sliding_windows(op: Op, taps: tuple[int, ...] = ()) -> list[Sliding]:
    return [window for window in windows_of(op, taps) if isinstance(window, Sliding)]


def convolve(op: Op, x: Array, weights: Array, bias: Array, *zero_points: Array) -> Array:
    dtype = _accumulator(op)
    x = _centered(x, zero_points, dtype)
    weights = _centered(weights, zero_points[1:], dtype)
    if op.name == DEPTHWISE:
        taps = _taps(x, _sliding_windows(op, weights.shape[:-2]), 0)
        total = reduce(jnp.add, [seen[..., None] * weights[position] for position, seen in taps])
        return total.reshape(*total.shape[:-2], weights.shape[-2] * weights.shape[-1]) + bias
    return _correlate(x, weights, _sliding_windows(op, weights.shape[1:-1])) + bias


def _correlate(x: Array, weights: Array, windows: list[Sliding]) -> Array:
    by_tap = jnp.moveaxis(weights, 0, -1)
    terms = [jnp.matmul(seen, by_tap[position], precision="highest") for position, seen in _taps(x, windows, 0)]
    return reduce(jnp.add, terms)


def convolve_transposed(op: Op, x: Array, weights: Array, bias: Array, *zero_points: Array) -> Array:
    """It is a convolution with the mirrored kernel, of an input with zeros between its elements."""
    dtype = _accumulator(op)
    x = _centered(x, zero_points, dtype)
    weights = _centered(weights, zero_points[1:], dtype)
    windows = windows_of(op, weights.shape[1:-1])
    spatial = [(window.taps - 1 + window.low, window.taps - 1 + window.high, window.stride - 1) for window in windows]
    spread = jax.lax.pad(x, np.zeros((), dtype), [(0, 0, 0), *spatial, (0, 0, 0)])
    return _correlate(spread, weights[:, ::-1, ::-1], [Sliding(window.taps, 1, 1, 0, 0) for window in windows]) + bias


def max_pool(op: Op, x: Array) -> Array:
    windows = _sliding_windows(op)
    if is_float(op.result.dtype) and "IGNORE" in op.attr("nan_mode", ""):
        return reduce(jnp.fmax, [seen for _, seen in _taps(x, windows, np.nan)])
    return reduce(jnp.maximum, [seen for _, seen in _taps(x, windows, identity("max", op.result.dtype) or 0)])


def average_pool(op: Op, x: Array, *zero_points: Array) -> Array:
    """Padding does not count."""
    windows = _sliding_windows(op)
    x = _centered(x, zero_points, _accumulator(op))
    total = reduce(jnp.add, [seen for _, seen in _taps(x, windows, 0)])
    count = reduce(jnp.add, [seen for _, seen in _taps(jnp.ones_like(x), windows, 0)])
    if is_float(op.result.dtype):
        return total / count
    average = _divide_in_fixed_point(total, count) + (zero_points[1] if zero_points else 0)
    return jnp.clip(average, identity("max", op.result.dtype), identity("min", op.result.dtype))


def _divide_in_fixed_point(total: Array, count: Array) -> Array:
    """As TOSA's specification does it: by a multiplier of about 31 bits, and a shift that rounds."""
    bits = 64 - jax.lax.clz(count - 1)
    multiplier = (((1 << 30) + 1) << bits) // count
    shift = 30 + bits
    return (total * multiplier + (1 << (shift - 1))) >> shift

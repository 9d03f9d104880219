"""What TOSA's ops compute: those that are elementwise, matmul, the reductions, and those that rearrange.

Each function here takes the op and its operands. The device converts what it returns to the result's element type.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from shardwright.core.ir import Op
from shardwright.core.ir.types import DYNAMIC, identity, is_float, is_integer
from shardwright.mlir.asm.kinds import KINDS
from shardwright.mlir.asm.literals import constant_array, numpy_type
from shardwright.mlir.dialects.scalars import Array, as_unsigned, divide_toward_zero
from shardwright.mlir.interpret import tosa_windows


@lru_cache(maxsize=1024)
def compile_tosa_op(op: Op) -> Callable[..., Array] | None:
    """Return a function from the op's operands to its result, or None if the op cannot be run."""
    name = op.name.removeprefix("tosa.")
    if name not in _FUNCTIONS:
        return None
    function = partial(_FUNCTIONS[name], op)
    return jax.jit(function) if op.operands and name not in _SHAPED_BY_OPERANDS else function


def _ignores_nan(op: Op) -> bool:
    return "IGNORE" in op.attr("nan_mode", "")


def _saturate(x: Array, dtype: str) -> Array:
    lowest = identity("max", dtype)
    highest = identity("min", dtype)
    return jnp.clip(x, lowest, highest)


def _cast(op: Op, x: Array) -> Array:
    if is_float(op.operands[0].dtype) and is_integer(op.result.dtype):
        return _saturate(jnp.rint(x.astype("f8")), op.result.dtype)
    return x


def _maximum(op: Op, x: Array, y: Array) -> Array:
    return jnp.fmax(x, y) if _ignores_nan(op) else jnp.maximum(x, y)


def _minimum(op: Op, x: Array, y: Array) -> Array:
    return jnp.fmin(x, y) if _ignores_nan(op) else jnp.minimum(x, y)


def _clamp(op: Op, x: Array) -> Array:
    def bound(end: str) -> np.ndarray:
        llvm_20_key = f"{end}_fp" if is_float(op.result.dtype) else f"{end}_int"
        return constant_array(KINDS["typed"].read(op.attr(f"{end}_val") or op.attr(llvm_20_key)))

    return jnp.minimum(_maximum(op, x, bound("min")), bound("max"))


def _shift_right_rounding(x: Array, amount: Array) -> Array:
    last_bit_out = (x >> jnp.maximum(amount - 1, 0)) & 1
    return (x >> amount) + jnp.where(amount > 0, last_bit_out, 0)


def _arithmetic_right_shift(op: Op, x: Array, amount: Array) -> Array:
    return _shift_right_rounding(x, amount) if op.attr("round") == "true" else x >> amount


def _mul(op: Op, x: Array, y: Array, shift: Array | None = None) -> Array:
    if is_float(op.result.dtype):
        return x * y
    # In the op's older form the shift is an attribute, such as `2 : i8`.
    amount = int(op.attr("shift", "0").split()[0]) if shift is None else shift.reshape(()).astype("i8")
    return _shift_right_rounding(x.astype("i8") * y, amount)


def _negate(op: Op, x: Array, *zero_points: Array) -> Array:
    if is_float(op.result.dtype) or not zero_points:
        return -x
    input_zero = zero_points[0].reshape(()).astype("i8")
    output_zero = zero_points[1].reshape(())
    return _saturate(input_zero - x + output_zero, op.result.dtype)


def _matmul(op: Op, x: Array, y: Array, *zero_points: Array) -> Array:
    dtype = numpy_type(op.result.dtype)
    x = x.astype(dtype)
    y = y.astype(dtype)
    if zero_points:
        x_zero, y_zero = zero_points
        x = x - x_zero.astype(dtype)
        y = y - y_zero.astype(dtype)
    return jnp.matmul(x, y, precision="highest")


def _reduce_with(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda op, x: function(x, op.attr("axis"), keepdims=True)


def _reduce_to_extreme(op: Op, x: Array) -> Array:
    """Compute reduce_max or reduce_min. Even where NaNs are ignored, a row of nothing else gives NaN."""
    name = op.name.removeprefix("tosa.reduce_")
    axis = op.attr("axis")
    initial = identity(name, op.result.dtype)
    if not (_ignores_nan(op) and is_float(op.result.dtype)):
        return getattr(jnp, name)(x, axis, keepdims=True, initial=initial)
    extreme = getattr(jnp, f"nan{name}")(x, axis, keepdims=True, initial=initial)
    return jnp.where(jnp.isnan(x).all(axis, keepdims=True), jnp.nan, extreme)


def _argmax(op: Op, x: Array) -> Array:
    if _ignores_nan(op):
        return jnp.nanargmax(x, op.attr("axis")).clip(0)  # It gives -1 for a row of NaNs.
    return jnp.argmax(x, op.attr("axis"))


def _transpose(op: Op, x: Array, order: Array | None = None) -> Array:
    return jnp.transpose(x, op.attr("perms") if order is None else order.tolist())


def _reshape(op: Op, x: Array, *_: Array) -> Array:
    return x.reshape([-1 if size == DYNAMIC else size for size in op.result.shape])


def _pad(_: Op, x: Array, padding: Array, fill: Array) -> Array:
    return jnp.pad(x, padding.reshape(-1, 2).tolist(), constant_values=fill.reshape(()))


def _const(op: Op) -> np.ndarray:
    return constant_array(op.attr("values") or op.attr("value"))


def _of_operands(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda _, *operands: function(*operands)


_NAMED_AS_IN_NUMPY = """abs add bitwise_and bitwise_not bitwise_or bitwise_xor ceil cos equal exp floor greater
greater_equal log logical_and logical_not logical_or logical_xor reciprocal sin tanh pow"""

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: _of_operands(getattr(jnp, name)) for name in _NAMED_AS_IN_NUMPY.split()},
    "sub": _of_operands(jnp.subtract),
    "intdiv": _of_operands(divide_toward_zero),
    "int_div": _of_operands(divide_toward_zero),
    "select": _of_operands(jnp.where),
    "erf": _of_operands(jax.lax.erf),
    "rsqrt": _of_operands(jax.lax.rsqrt),
    "sigmoid": _of_operands(jax.nn.sigmoid),
    "clz": _of_operands(jax.lax.clz),
    "identity": lambda _, x: x,
    "logical_left_shift": _of_operands(jnp.left_shift),
    "logical_right_shift": lambda _, x, amount: as_unsigned(x) >> as_unsigned(amount),
    "arithmetic_right_shift": _arithmetic_right_shift,
    "maximum": _maximum,
    "minimum": _minimum,
    "cast": _cast,
    "clamp": _clamp,
    "mul": _mul,
    "negate": _negate,
    "matmul": _matmul,
    "conv2d": tosa_windows.convolve,
    "conv3d": tosa_windows.convolve,
    "depthwise_conv2d": tosa_windows.convolve,
    "transpose_conv2d": tosa_windows.convolve_transposed,
    "max_pool2d": tosa_windows.max_pool,
    "avg_pool2d": tosa_windows.average_pool,
    "reduce_sum": _reduce_with(jnp.sum),
    "reduce_product": _reduce_with(jnp.prod),
    "reduce_all": _reduce_with(jnp.all),
    "reduce_any": _reduce_with(jnp.any),
    "reduce_max": _reduce_to_extreme,
    "reduce_min": _reduce_to_extreme,
    "argmax": _argmax,
    "reverse": lambda op, x: jnp.flip(x, op.attr("axis")),
    "concat": lambda op, *xs: jnp.concatenate(xs, op.attr("axis")),
    "transpose": _transpose,
    "reshape": _reshape,
    "slice": lambda _, x, starts, sizes: jax.lax.dynamic_slice(x, starts.tolist(), sizes.tolist()),
    "tile": lambda _, x, times: jnp.tile(x, times.tolist()),
    "pad": _pad,
    "const": _const,
    "const_shape": _const,
}
# The values of their operands decide the result's shape, so they cannot be traced.
_SHAPED_BY_OPERANDS = ("transpose", "slice", "tile", "pad")

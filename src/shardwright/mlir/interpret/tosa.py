"""What TOSA's elementwise ops, matmul and reductions compute."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from shardwright.core.ir import Op
from shardwright.core.ir.types import DYNAMIC, identity, is_float, is_integer
from shardwright.mlir.asm.kinds import KINDS
from shardwright.mlir.asm.literals import array, numpy_type
from shardwright.mlir.dialects.scalars import FUNCTIONS, unsigned
from shardwright.mlir.dialects.tosa import REDUCTIONS

_SAME = """abs add bitwise_and bitwise_not bitwise_or bitwise_xor ceil cos equal exp floor greater greater_equal log
logical_and logical_not logical_or logical_xor reciprocal sin tanh pow"""


def _skips(op: Op) -> bool:
    return "IGNORE" in op.attr("nan_mode", "")


def _limited(x: Any, dtype: str) -> Any:
    return jnp.clip(x, identity("max", dtype), identity("min", dtype))


def _cast(op: Op, x: Any) -> Any:
    rounds = is_float(op.operands[0].dtype) and is_integer(op.result.dtype)
    return _limited(jnp.rint(x.astype("f8")), op.result.dtype) if rounds else x


def _clamp(op: Op, x: Any) -> Any:
    old = "fp" if is_float(op.result.dtype) else "int"  # as LLVM 20 names the bounds
    low, high = (array(KINDS["typed"].read(op.attr(f"{end}_val") or op.attr(f"{end}_{old}"))) for end in ("min", "max"))
    return jnp.minimum((jnp.fmax if _skips(op) else jnp.maximum)(x, low), high)


def _rounded_shift(x: Any, n: Any) -> Any:
    return (x >> n) + jnp.where(n > 0, x >> jnp.maximum(n - 1, 0) & 1, 0)


def _mul(op: Op, x: Any, y: Any, shift: Any = None) -> Any:
    if is_float(op.result.dtype):
        return x * y
    shift = int(op.attr("shift", "0").split()[0]) if shift is None else shift.reshape(()).astype("i8")
    return _rounded_shift(x.astype("i8") * y, shift)


def _negate(op: Op, x: Any, *zeros: Any) -> Any:
    if is_float(op.result.dtype) or not zeros:
        return -x
    return _limited(zeros[0].reshape(()).astype("i8") - x + zeros[1].reshape(()), op.result.dtype)


def _matmul(op: Op, x: Any, y: Any, *zeros: Any) -> Any:
    dtype = numpy_type(op.result.dtype)
    x, y = (v.astype(dtype) - z for v, z in zip((x, y), [z.astype(dtype) for z in zeros] or (0, 0), strict=True))
    return jnp.matmul(x, y, precision="highest")


def _reduce(op: Op, x: Any) -> Any:
    name, axis = op.name.removeprefix("tosa.reduce_"), op.attr("axis")
    if name not in ("max", "min"):
        return getattr(jnp, name.replace("product", "prod"))(x, axis, keepdims=True)
    skips = _skips(op) and is_float(op.result.dtype)
    found = getattr(jnp, "nan" * skips + name)(x, axis, keepdims=True, initial=identity(name, op.result.dtype))
    return jnp.where(jnp.isnan(x).all(axis, keepdims=True), jnp.nan, found) if skips else found


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *args: function(*args)


_OPS: dict[str, Callable[..., Any]] = {
    **{name: _plain(getattr(jnp, name)) for name in _SAME.split()},
    **{f"reduce_{name}": _reduce for name in REDUCTIONS},
    **dict.fromkeys(("intdiv", "int_div"), lambda _, x, y: FUNCTIONS["divsi"](jnp, x, y)),
    "sub": _plain(jnp.subtract),
    "select": _plain(jnp.where),
    "erf": _plain(jax.lax.erf),
    "rsqrt": _plain(jax.lax.rsqrt),
    "sigmoid": _plain(jax.nn.sigmoid),
    "clz": _plain(jax.lax.clz),
    "identity": lambda _, x: x,
    "logical_left_shift": _plain(jnp.left_shift),
    "logical_right_shift": lambda _, x, n: unsigned(x) >> unsigned(n),
    "arithmetic_right_shift": lambda op, x, n: _rounded_shift(x, n) if op.attr("round") == "true" else x >> n,
    "maximum": lambda op, x, y: (jnp.fmax if _skips(op) else jnp.maximum)(x, y),
    "minimum": lambda op, x, y: (jnp.fmin if _skips(op) else jnp.minimum)(x, y),
    "cast": _cast,
    "clamp": _clamp,
    "mul": _mul,
    "negate": _negate,
    "matmul": _matmul,
    "argmax": lambda op, x: (jnp.nanargmax if _skips(op) else jnp.argmax)(x, op.attr("axis")).clip(0),
    "reverse": lambda op, x: jnp.flip(x, op.attr("axis")),
    "concat": lambda op, *xs: jnp.concatenate(xs, op.attr("axis")),
    "transpose": lambda op, x, *order: jnp.transpose(x, order[0].tolist() if order else op.attr("perms")),
    "reshape": lambda op, x, *_: x.reshape([-1 if size == DYNAMIC else size for size in op.result.shape]),
    "slice": lambda _, x, starts, sizes: jax.lax.dynamic_slice(x, starts.tolist(), sizes.tolist()),
    "tile": lambda _, x, times: jnp.tile(x, times.tolist()),
    "pad": lambda _, x, pads, fill: jnp.pad(x, pads.reshape(-1, 2).tolist(), constant_values=fill.reshape(())),
    **dict.fromkeys(("const", "const_shape"), lambda op: array(op.attr("values") or op.attr("value"))),
}
_SHAPED = ("transpose", "slice", "tile", "pad")  # whose operands decide the result's shape


@lru_cache(maxsize=1024)
def function(op: Op) -> Callable[..., Any] | None:
    name = op.name.removeprefix("tosa.")
    found = partial(_OPS[name], op) if name in _OPS else None
    return jax.jit(found) if found and op.operands and name not in _SHAPED else found

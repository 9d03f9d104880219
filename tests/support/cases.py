"""Small programs that between them use every rule and every strategy.

`CASES` maps a name to a function that builds the case. Tests split them over a 2 x 3 mesh, so most sizes are uneven.
A case is a JAX function where JAX can express it, and else StableHLO text.
"""

import re
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from tests.support import mesh_of, normal, numbers
from tests.support.forced import ragged_dot_by_masks


class Case(NamedTuple):
    text: str
    args: tuple
    want: list | None = None  # the results, where XLA cannot run the module on one device


CASES = {}
_MLIR_DTYPES = {"float32": "f32", "int32": "i32", "complex64": "complex<f32>", "bool": "i1", "uint32": "ui32"}


def case(name, fn, *args):
    CASES[name] = lambda: Case(jax.jit(fn, keep_unused=True).lower(*args).as_text(), args)


def op_case(name, op, attrs, result, *args):
    CASES[name] = partial(one_op, op, attrs, result, *args)


def text_case(name, body, results, *args):
    CASES[name] = partial(module, body, results, *args)


def tensor_type(array):
    dims = "".join(f"{size}x" for size in array.shape)
    return f"tensor<{dims}{_MLIR_DTYPES[array.dtype.name]}>"


def module(body, results, *args):
    """The arguments are %0, %1 and so on. `body` ends by defining %r, which has a result of each type in `results`."""
    parameters = ", ".join(f"%{i}: {tensor_type(arg)}" for i, arg in enumerate(args))
    types = ", ".join(results)
    returned = ", ".join(f"%r#{i}" for i in range(len(results)))
    body = body.replace("%r =", f"%r:{len(results)} =")
    return Case(f"func.func @main({parameters}) -> ({types}) {{\n{body}\nreturn {returned} : {types}\n}}", args)


def one_op(name, attrs, result, *args):
    operands = ", ".join(f"%{i}" for i in range(len(args)))
    types = ", ".join(map(tensor_type, args))
    return module(f'%r = "{name}"({operands}) {attrs} : ({types}) -> {result}', [result], *args)


def ints(*shape, seed=0):
    return numbers(*shape, dtype=np.int32, seed=seed)


def indices(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape).astype(np.int32)


def complex_normal(*shape):
    return (normal(*shape) + 1j * normal(*shape, seed=1)).astype(np.complex64)


def with_infinity(x):
    """Padding that is zeroed, where it should be left out, makes NaN of it."""
    x = x.copy()
    x.flat[-2] = np.inf
    return x


a = numbers(5, 6)
b = numbers(5, 6, seed=1)
cube = numbers(2, 5, 3)
MATRIX = tensor_type(a)
ADD = """{^bb0(%p: tensor<f32>, %q: tensor<f32>):
    %s = stablehlo.add %p, %q : tensor<f32> stablehlo.return %s : tensor<f32>}"""
AT_LEAST = """{^bb0(%u: tensor<f32>, %v: tensor<f32>):
    %t = stablehlo.compare GE, %u, %v : (tensor<f32>, tensor<f32>) -> tensor<i1> stablehlo.return %t : tensor<i1>}"""

# Elementwise ops, and ops without operands

case("scale", lambda x, y: (x * 2 - y) / 4, a, b)
case("select", lambda c, x, y: lax.select(c, x, y), np.True_, a, b)
case("clamp", lambda x: lax.clamp(-1.0, x, 2.0), a)
case("bitcast", lambda x: lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.uint8), jnp.int32), a)
op_case("map", "stablehlo.map", f"({ADD}) {{dimensions = array<i64: 0, 1>}}", MATRIX, a, b)
case("iota", lambda x: x + lax.broadcasted_iota(jnp.float32, (5, 6), 0) * jnp.arange(6.0)[::-1], a)
case("literal", lambda x: x + a, b)
case("random_bits", lambda k: lax.rng_bit_generator(k, (5, 6))[1], np.uint32([1, 2, 3, 4]))
case("random_point", lambda x: lax.rng_uniform(x, x + 1, (5,)), np.int32(3))


def elementwise(name):
    """A module of the one op `name`."""
    short = name.split(".")[1]
    x = normal(5) * 0.4 + 0.6
    y = normal(5, seed=1) + 2
    floats = "tensor<5xf32>"
    special = {
        "compare": ("{comparison_direction = #stablehlo<comparison_direction LT>}", "tensor<5xi1>", x, y - 2),
        "complex": ("", "tensor<5xcomplex<f32>>", x, y),
        "convert": ("", "tensor<5xi32>", y),
        "conj": ("", "tensor<5xcomplex<f32>>", complex_normal(5)),
        "real": ("", floats, complex_normal(5)),
        "imag": ("", floats, complex_normal(5)),
        "select": ("", floats, x > 0.6, x, y),
        "clamp": ("", floats, x, y, x + 1),
        "fma": ("", floats, x, y, x + 1),
        "reduce_precision": ("{exponent_bits = 5 : i32, mantissa_bits = 3 : i32}", floats, x),
    }
    if short in special:
        return one_op(name, *special[short])
    if re.fullmatch(r"and|or|xor|shift_\w+|mulhi", short):
        return one_op(name, "", "tensor<5xi32>", ints(5), abs(ints(5, seed=1)))
    if short in ("not", "popcnt", "count_leading_zeros"):
        return one_op(name, "", "tensor<5xi32>", ints(5))
    if short.startswith("is_"):
        return one_op(name, "", "tensor<5xi1>", with_infinity(x))
    if re.fullmatch(r"add|atan2|divide|m..imum|multiply|power|remainder|subtract|next_after|polygamma|zeta", short):
        return one_op(name, "", floats, np.ceil(y), abs(x))
    return one_op(name, "", floats, x)


# Shapes

case("broadcast", lambda x: lax.broadcast_in_dim(x, (5, 2, 3), (0, 2)), numbers(5, 1))
case("transpose", lambda x: x.transpose(2, 0, 1), cube)
case("split", lambda x: x.reshape(2, 6, 1, 5), numbers(12, 5))
case("merge", lambda x: x.reshape(30), numbers(2, 3, 5))
case("regroup", lambda x: x.reshape(4, 15), numbers(6, 10))

# Contractions

case("dot", partial(jnp.einsum, "bik,bkj->bij"), with_infinity(cube), numbers(2, 3, 4) + 5)
case(
    "dot_twice",
    partial(jnp.einsum, "ikl,lk->i", preferred_element_type=jnp.int32),
    np.int8(cube),
    np.int8(numbers(3, 5)),
)
case("dot_weight_gradient", partial(jnp.tensordot, axes=((0, 1), (0, 1))), numbers(2, 5, 1), numbers(2, 5))
case("ring", partial(jnp.einsum, "ik,kj->ij"), numbers(6, 6), numbers(6, 6, seed=1))
op_case("plain_dot", "stablehlo.dot", "", "tensor<5xf32>", a, numbers(6))


def ragged_case(name, ragged_dim, fields, result, *args):
    attrs = f"""{{ragged_dot_dimension_numbers =
        #chlo.ragged_dot<lhs_contracting_dimensions = [1], lhs_ragged_dimensions = [{ragged_dim}], {fields}>}}"""
    CASES[name] = lambda: one_op("chlo.ragged_dot", attrs, result, *args)._replace(want=[ragged_dot_by_masks(*args)])


ragged_case(
    "ragged_rows",
    0,
    "rhs_contracting_dimensions = [1], rhs_group_dimensions = [0]",
    "tensor<7x2xf32>",
    numbers(7, 4),
    numbers(3, 4, 2),
    np.int32([2, 0, 4]),
)
ragged_case(
    "ragged_contraction",
    1,
    "rhs_contracting_dimensions = [0]",
    "tensor<3x2x4xf32>",
    numbers(2, 7),
    numbers(7, 4),
    np.int32([1, 3, 3]),
)

# Reductions

case("sum", lambda x: lax.reduce(x, np.float32(0), lax.add, (0, 2)), cube)
op_case(
    "sum_from_five", "stablehlo.reduce", f"({ADD}) {{dimensions = array<i64: 0>}}", "tensor<6xf32>", a, np.float32(5)
)
case("max_with_nan", lambda x: (x.max(0), x.min(1)), np.where(a == 2, np.nan, a))
case("product", lambda x: x.prod(0), ints(5, 2))
case("any", lambda x: (x.any(0), x.all(1)), a > 0)
case("bitwise", lambda x: (lax.reduce_xor(x, (0,)), lax.reduce_and(x, (0,))), ints(5, 6))
case("argmax", lambda x: jnp.argmax(x, 0), np.where(a == -3, np.nan, a))
case(
    "moments",
    lambda x: lax.reduce((x, x), (0.0, 1.0), lambda p, q: (p[0] + q[0], p[1] * q[1]), (0, 1)),
    numbers(5, 2) + 4,
)

# Views

case("slice", lambda x: x[1:4, 2:], a)
case("strided", lambda x: lax.slice(x, (1, 0), (13, 3), (3, 2)), numbers(13, 3))
case("one_row", lambda x: x[3], a)
case("reverse", lambda x: x[::-1, ::-1], a)
case("pad", lambda x: lax.pad(x, 7.0, [(2, -1, 1), (-2, 3, 0)]), a)
case("pad_traced", lambda x, v: lax.pad(x, v, [(1, 2, 0), (0, 0, 2)]), a, np.float32(9))
case("roll", lambda x: jnp.roll(x, (2, -1), (0, 1)), a)
case("wrap", lambda x: jnp.pad(x, ((2, 1), (1, 1)), mode="wrap"), a)
case("concatenate", lambda x, y, z: jnp.concatenate([x, y, z[1:]]), a, numbers(1, 6), numbers(4, 6))
case("stencil", lambda u: u.at[1:-1, 1:-1].add(u[2:, 1:-1] + u[:-2, 2:] - u[1:-1, :-2]), numbers(11, 12))

# Dynamic slices and updates

for start in (-1, 2, 9):  # before the operand, inside it, and past its end
    case(
        f"dynamic_slice_{start}",
        lambda x, i: lax.dynamic_slice(x, (i, i), (3, 1), allow_negative_indices=False),
        numbers(8, 5),
        np.int32(start),
    )
    case(
        f"dynamic_update_{start}",
        lambda x, u, i: lax.dynamic_update_slice(x, u, (i, 1), allow_negative_indices=False),
        numbers(8, 5),
        numbers(3, 2) + 9,
        np.int32(start),
    )
case(
    "dynamic slice of padding",
    lambda x, i, j: lax.dynamic_slice(jnp.pad(x, ((0, 0), (4, 0)), constant_values=1), (i, j), (3, 5)),
    a,
    np.int32(1),
    np.int32(2),
)
case("roll_traced", lambda x, i: jnp.roll(x, i, 0), numbers(7, 2), np.int32(3))

# Gathers and scatters

case("embedding", lambda t, i: t.at[i].get(mode="clip"), a, indices(-7, 8, 4, 2))
case("take_along_axis", lambda x, i: jnp.take_along_axis(x, i, 1), a, indices(0, 7, 5, 2))
case("one_a_row", lambda x, i: x[jnp.arange(5), i], a, indices(0, 6, 5))
case("windows", lambda x, i: jax.vmap(lambda j: lax.dynamic_slice(x, (j[0], j[1]), (2, 3)))(i), a, indices(0, 7, 4, 2))
case("scatter_add", lambda t, i, u: t.at[i].add(u), a, indices(-7, 8, 7), numbers(7, 6))
case("scatter_max", lambda t, i, u: t.at[i].max(u), numbers(5), indices(0, 6, 7), numbers(7))
case("scatter_multiply", lambda t, i, u: t.at[i].multiply(u), numbers(5), indices(0, 6, 7), numbers(7))
case("scatter_set", lambda t, i, u: t.at[i].set(u), a, np.int32([4, 9, 0]), numbers(3, 6))
case(
    "scatter_windows",
    jax.vmap(lambda c, t, p: lax.dynamic_update_slice(c, t, (p,))),
    numbers(3, 7),
    numbers(3, 3) + 9,
    np.int32([0, 3, 8]),
)
case(
    "scatter_dropped_windows",
    lambda x, i, u: lax.scatter_add(x, i, u, lax.ScatterDimensionNumbers((0,), (), (0,)), mode="drop"),
    numbers(7),
    np.int32([[-1], [2], [5], [4]]),
    numbers(3, 4),
)

# Convolutions


def conv(strides=(1,), padding="SAME", dims=("NWC", "WIO", "NWC"), **options):
    return partial(lax.conv_general_dilated, window_strides=strides, padding=padding, dimension_numbers=dims, **options)


case("conv", conv(), numbers(2, 7, 3), numbers(3, 3, 2))
case("conv_strided", conv((2,), [(-1, 3)], rhs_dilation=(2,)), numbers(1, 13, 1), numbers(3, 1, 1))
case("conv_transposed", conv((1,), [(2, 3)], lhs_dilation=(3,)), numbers(1, 5, 1), numbers(4, 1, 1))
case("conv_long_kernel", conv((1,), "VALID"), with_infinity(numbers(1, 9, 1)), numbers(7, 1, 1) + 5)
case("conv_groups", conv(feature_group_count=2), numbers(2, 3, 6), numbers(1, 3, 6))
case("conv_depthwise", conv(feature_group_count=5), numbers(1, 3, 5), numbers(2, 1, 5))
case("conv_batch_groups", conv(batch_group_count=2), numbers(6, 2, 3), numbers(1, 3, 2))
case("conv_2d", conv((1, 2), dims=("NCHW", "OIHW", "HWCN")), numbers(1, 1, 5, 8), numbers(1, 1, 3, 2))
case(  # Along its last dimension the kernel is longer than the result.
    "conv_filter_gradient",
    conv((1, 1), [(0, 0), (1, 1)], dims=("NCHW", "OIHW", "NCHW")),
    numbers(1, 1, 5, 2),
    numbers(1, 1, 1, 4),
)
case(
    "convolution, space first",
    conv(padding=[(1, 3)], dims=("WNC", "IOW", "NWC"), rhs_dilation=(2,)),
    numbers(9, 5, 4),
    numbers(4, 2, 2),
)
text_case(
    "reversed_kernel",
    "%r = stablehlo.convolution(%0, %1) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {reverse = [true]}"
    " {batch_group_count = 1 : i64, feature_group_count = 1 : i64}"
    " : (tensor<1x7x1xf32>, tensor<3x1x1xf32>) -> tensor<1x5x1xf32>",
    ["tensor<1x5x1xf32>"],
    numbers(1, 7, 1),
    np.float32([1, 2, 5]).reshape(3, 1, 1),
)

# Pools and their gradients


def pool(x, window=(3, 2), strides=(1, 1), padding="SAME", **options):
    return lax.reduce_window(x, -np.inf, lax.max, window, strides, padding, **options)


case("pool", pool, a)
case(
    "pool_dilated",
    partial(pool, strides=(2, 1), padding=[(1, 2), (0, 1)], base_dilation=(2, 1), window_dilation=(1, 3)),
    a,
)
op_case(
    "window_from_five",
    "stablehlo.reduce_window",
    f"({ADD}) {{window_dimensions = array<i64: 2, 3>, padding = dense<[[1, 1], [0, 0]]> : tensor<2x2xi64>}}",
    "tensor<6x4xf32>",
    a,
    np.float32(5),
)
case("pool_gradient", jax.grad(lambda x: (pool(x) * b).sum()), a)
case("pool_gradient_strided", jax.grad(lambda x: pool(x, (3, 1), (2, 3)).sum()), numbers(11, 6))
op_case(
    "padded_select_and_scatter",
    "stablehlo.select_and_scatter",
    f"({AT_LEAST}, {ADD}) {{window_dimensions = array<i64: 3, 3>, padding = dense<1> : tensor<2x2xi64>}}",
    MATRIX,
    np.where(a < 2, -np.inf, a),
    b,
    np.float32(1),
)

# Cumulative ops

case("cumsum", lambda x: jnp.cumsum(x, 0), a)
case("cummax_backward", lambda x: lax.cummax(x, 0, reverse=True), a)
case("cumlogsumexp", lambda x: lax.cumlogsumexp(x, 0), numbers(7))
SCAN = """%r = "chlo.scan"(%0, %1) <{dimension = 0 : i64, is_associative = true, is_reverse = REVERSE,
    operandSegmentSizes = array<i32: 1, 1>, resultSegmentSizes = array<i32: 1, 1>}> ({
    ^bb0(%p: tensor<6xf32>, %q: tensor<6xf32>): %s = stablehlo.add %p, %q : tensor<6xf32>
    stablehlo.return %s, %s : tensor<6xf32>, tensor<6xf32>
    }) : (tensor<5x6xf32>, tensor<6xf32>) -> (tensor<5x6xf32>, tensor<6xf32>)"""
for reverse in ("false", "true"):
    text_case(f"scan, reverse {reverse}", SCAN.replace("REVERSE", reverse), [MATRIX, "tensor<6xf32>"], a, b[0])

# Sorts and Fourier transforms

case("sort", lambda k, v: lax.sort((k, v), dimension=0), numbers(11, 2), numbers(11, 2, seed=1))
case("sort_integers", jnp.sort, ints(12))
case("sort_by_columns", lambda k, v: lax.sort((k, v)), numbers(199), numbers(199, seed=1))
case("top_k", lambda x: lax.top_k(x, 3), np.where(a.T < 1, -np.inf, a.T))
case("top_k of a type without zero", lambda x: lax.top_k(x, 2), (2.0**a.T).astype("float8_e8m0fnu"))
case("fft", jnp.fft.fft, complex_normal(2, 36))
case("ifft2", jnp.fft.ifft2, complex_normal(4, 9))
case("rfft2", lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x) * 2, (5, 6)), a)

# Linear algebra

positive_definite = np.einsum("bij,bkj->bik", normal(5, 3, 3), normal(5, 3, 3)) + np.eye(3, dtype=np.float32)
case("lapack", jnp.linalg.cholesky, positive_definite)
case("tall_qr", jnp.linalg.qr, normal(3, 19, 3))
case("wide_svd", jnp.linalg.pinv, normal(3, 19))
text_case(
    "cholesky",
    "%l = stablehlo.cholesky %0, lower = true : tensor<5x3x3xf32>\n"
    '%r = "stablehlo.triangular_solve"(%l, %1) {left_side = true, lower = true, unit_diagonal = false,'
    " transpose_a = #stablehlo<transpose NO_TRANSPOSE>}"
    " : (tensor<5x3x3xf32>, tensor<5x3x4xf32>) -> tensor<5x3x4xf32>",
    ["tensor<5x3x4xf32>"],
    positive_definite,
    normal(5, 3, 4),
)

# Control flow, placement and manual regions

case("barrier", lambda x, y: lax.optimization_barrier((x, y)), a, numbers(4))
case("loop", lambda x: lax.while_loop(lambda v: v.sum() < 99, lambda v: v + abs(x), x), a)
case("branch", lambda i, x: lax.switch(i, [lambda: x + 1, lambda: -x, lambda: x[::-1]]), np.int32(2), a)
op_case(
    "placement",
    "stablehlo.custom_call",
    '{call_target_name = "annotate_device_placement", has_side_effect = true, '
    'mhlo.frontend_attributes = {_xla_buffer_placement = "pinned_host"}}',
    "tensor<5x4xf32>",
    numbers(5, 4),
)


def _shard_map():
    mapped = jax.shard_map(
        lambda t: lax.psum(t, "y") + lax.axis_index("x"), mesh=mesh_of(x=2, y=3), in_specs=P("x", "y"), out_specs=P("x")
    )
    x = numbers(4, 6)
    want = x.reshape(4, 3, 2).sum(1) + np.float32([[0], [0], [1], [1]])
    return Case(jax.jit(lambda x: mapped(x * 2 - x)).lower(x).as_text(), (x,), [want])


CASES["shard_map"] = _shard_map

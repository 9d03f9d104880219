"""Small programs that between them use every rule and every strategy."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from tests.support import mesh_of, normal, numbers
from tests.support.forced import ragged_dot_by_masks

CASES = {}
_MLIR = {"float32": "f32", "int32": "i32", "complex64": "complex<f32>", "bool": "i1", "uint32": "ui32"}


def case(name, fn, *args):
    CASES[name] = lambda: (jax.jit(fn, keep_unused=True).lower(*args).as_text(), args)


def spelled(array):
    return f"tensor<{''.join(f'{n}x' for n in array.shape)}{_MLIR[array.dtype.name]}>"


def module(body, results, *args):
    """`body` ends by defining %r, which has one result for each of `results`."""
    named = ", ".join(f"%{i}: {spelled(a)}" for i, a in enumerate(args))
    types = ", ".join(results)
    returned = ", ".join(f"%r#{i}" for i in range(len(results)))
    body = re.sub(r"%r =", f"%r:{len(results)} =", body)
    return f"func.func @main({named}) -> ({types}) {{\n{body}\nreturn {returned} : {types}\n}}", args


def one_op(name, attrs, result, *args):
    operands, types = ", ".join(f"%{i}" for i in range(len(args))), ", ".join(map(spelled, args))
    return module(f'%r = "{name}"({operands}) {attrs} : ({types}) -> {result}', [result], *args)


def ints(*shape, seed=0):
    return numbers(*shape, dtype=np.int32, seed=seed)


def ids(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape).astype(np.int32)


def waves(*shape):
    return (normal(*shape) + 1j * normal(*shape, seed=1)).astype(np.complex64)


def conv(strides=(1,), padding="SAME", numbers=("NWC", "WIO", "NWC"), **options):
    return partial(
        lax.conv_general_dilated, window_strides=strides, padding=padding, dimension_numbers=numbers, **options
    )


def pool(x, window=(3, 2), strides=(1, 1), padding="SAME", **options):
    return lax.reduce_window(x, -np.inf, lax.max, window, strides, padding, **options)


def infinite(x):
    x = x.copy()
    x.flat[-2] = np.inf
    return x


a, b, cube = numbers(5, 6), numbers(5, 6, seed=1), numbers(2, 5, 3)
spd = np.einsum("bij,bkj->bik", *[normal(5, 3, 3)] * 2) + np.eye(3, dtype=np.float32)

case(
    "convolution, space first",
    conv(padding=[(1, 3)], numbers=("WNC", "IOW", "NWC"), rhs_dilation=(2,)),
    numbers(9, 5, 4),
    numbers(4, 2, 2),
)
case("ring", lambda x, y: jnp.einsum("ik,kj->ij", x, y), numbers(6, 6), numbers(6, 6, seed=1))
SCAN = """%r = "chlo.scan"(%0, %1) <{dimension = 0 : i64, is_associative = true, is_reverse = REVERSE,
    operandSegmentSizes = array<i32: 1, 1>, resultSegmentSizes = array<i32: 1, 1>}> ({
    ^bb0(%p: tensor<6xf32>, %q: tensor<6xf32>): %s = stablehlo.add %p, %q : tensor<6xf32>
    stablehlo.return %s, %s : tensor<6xf32>, tensor<6xf32>
    }) : (tensor<5x6xf32>, tensor<6xf32>) -> (tensor<5x6xf32>, tensor<6xf32>)"""
for flag in ("false", "true"):
    CASES[f"scan, reverse {flag}"] = partial(
        module, SCAN.replace("REVERSE", flag), [spelled(a), spelled(b[0])], a, b[0]
    )
case(
    "dynamic slice of padding",
    lambda x, i, j: lax.dynamic_slice(jnp.pad(x, ((0, 0), (4, 0)), constant_values=1), (i, j), (3, 5)),
    a,
    np.int32(1),
    np.int32(2),
)
case("scale", lambda x, y: (x * 2 - y) / 4, a, b)
case("select", lambda c, x, y: lax.select(c, x, y), np.True_, a, b)
case("clamp", lambda x: lax.clamp(-1.0, x, 2.0), a)
case("bitcast", lambda x: lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.uint8), jnp.int32), a)
case("iota", lambda x: x + lax.broadcasted_iota(jnp.float32, (5, 6), 0) * jnp.arange(6.0)[::-1], a)
case("literal", lambda x: x + a, b)
case("broadcast", lambda x: lax.broadcast_in_dim(x, (5, 2, 3), (0, 2)), numbers(5, 1))
case("transpose", lambda x: x.transpose(2, 0, 1), cube)
case("split", lambda x: x.reshape(2, 6, 1, 5), numbers(12, 5))
case("merge", lambda x: x.reshape(30), numbers(2, 3, 5))
case("regroup", lambda x: x.reshape(4, 15), numbers(6, 10))
case("dot", lambda x, y: jnp.einsum("bik,bkj->bij", x, y), infinite(cube), numbers(2, 3, 4) + 5)
case(
    "dot_twice",
    lambda x, y: jnp.einsum("ikl,lk->i", x, y, preferred_element_type=jnp.int32),
    *[np.int8(v) for v in (cube, numbers(3, 5))],
)
case("sum", lambda x: lax.reduce(x, np.float32(0), lax.add, (0, 2)), cube)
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
for start in (-1, 2, 9):
    at = np.int32(start)
    case(
        f"dynamic_slice_{start}",
        lambda x, i: lax.dynamic_slice(x, (i, i), (3, 1), allow_negative_indices=False),
        numbers(8, 5),
        at,
    )
    case(
        f"dynamic_update_{start}",
        lambda x, u, i: lax.dynamic_update_slice(x, u, (i, 1), allow_negative_indices=False),
        numbers(8, 5),
        numbers(3, 2) + 9,
        at,
    )
case("roll_traced", lambda x, i: jnp.roll(x, i, 0), numbers(7, 2), np.int32(3))
case("embedding", lambda t, i: t.at[i].get(mode="clip"), a, ids(-7, 8, 4, 2))
case("take_along_axis", lambda x, i: jnp.take_along_axis(x, i, 1), a, ids(0, 7, 5, 2))
case("one_a_row", lambda x, i: x[jnp.arange(5), i], a, ids(0, 6, 5))
case("windows", lambda x, i: jax.vmap(lambda j: lax.dynamic_slice(x, (j[0], j[1]), (2, 3)))(i), a, ids(0, 7, 4, 2))
case("scatter_add", lambda t, i, u: t.at[i].add(u), a, ids(-7, 8, 7), numbers(7, 6))
case("scatter_max", lambda t, i, u: t.at[i].max(u), numbers(5), ids(0, 6, 7), numbers(7))
case("scatter_multiply", lambda t, i, u: t.at[i].multiply(u), numbers(5), ids(0, 6, 7), numbers(7))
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
case("conv", conv(), numbers(2, 7, 3), numbers(3, 3, 2))
case("conv_strided", conv((2,), [(-1, 3)], rhs_dilation=(2,)), numbers(1, 13, 1), numbers(3, 1, 1))
case("conv_transposed", conv((1,), [(2, 3)], lhs_dilation=(3,)), numbers(1, 5, 1), numbers(4, 1, 1))
case("conv_long_kernel", conv((1,), "VALID"), infinite(numbers(1, 9, 1)), numbers(7, 1, 1) + 5)
case("conv_groups", conv(feature_group_count=2), numbers(2, 3, 6), numbers(1, 3, 6))
case("conv_depthwise", conv(feature_group_count=5), numbers(1, 3, 5), numbers(2, 1, 5))
case("conv_batch_groups", conv(batch_group_count=2), numbers(6, 2, 3), numbers(1, 3, 2))
case("conv_2d", conv((1, 2), numbers=("NCHW", "OIHW", "HWCN")), numbers(1, 1, 5, 8), numbers(1, 1, 3, 2))
case("pool", pool, a)
case(
    "pool_dilated",
    partial(pool, strides=(2, 1), padding=[(1, 2), (0, 1)], base_dilation=(2, 1), window_dilation=(1, 3)),
    a,
)
case("pool_gradient", jax.grad(lambda x: (pool(x) * b).sum()), a)
case("pool_gradient_strided", jax.grad(lambda x: pool(x, (3, 1), (2, 3)).sum()), numbers(11, 6))
case("cumsum", lambda x: jnp.cumsum(x, 0), a)
case("cummax_backward", lambda x: lax.cummax(x, 0, reverse=True), a)
case("cumlogsumexp", lambda x: lax.cumlogsumexp(x, 0), numbers(7))
case("top_k of a type without zero", lambda x: lax.top_k(x, 2), (2.0**a.T).astype("float8_e8m0fnu"))
CASES["placement"] = lambda: one_op(
    "stablehlo.custom_call",
    '{call_target_name = "annotate_device_placement", has_side_effect = true, '
    'mhlo.frontend_attributes = {_xla_buffer_placement = "pinned_host"}}',
    "tensor<5x4xf32>",
    numbers(5, 4),
)
case("top_k", lambda x: lax.top_k(x, 3), np.where(a.T < 1, -np.inf, a.T))
case("sort", lambda k, v: lax.sort((k, v), dimension=0), numbers(11, 2), numbers(11, 2, seed=1))
case("sort_integers", jnp.sort, ints(12))
case("fft", jnp.fft.fft, waves(2, 36))
case("ifft2", jnp.fft.ifft2, waves(4, 9))
case("rfft2", lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x) * 2, (5, 6)), a)
case("lapack", jnp.linalg.cholesky, spd)
case("barrier", lambda x, y: lax.optimization_barrier((x, y)), a, numbers(4))
case("loop", lambda x: lax.while_loop(lambda v: v.sum() < 99, lambda v: v + abs(x), x), a)
case("branch", lambda i, x: lax.switch(i, [lambda: x + 1, lambda: -x, lambda: x[::-1]]), np.int32(2), a)
case("random_bits", lambda k: lax.rng_bit_generator(k, (5, 6))[1], np.uint32([1, 2, 3, 4]))
case("random_point", lambda x: lax.rng_uniform(x, x + 1, (5,)), np.int32(3))

F = "tensor<5x6xf32>"
ADD = """({^bb0(%p: tensor<f32>, %q: tensor<f32>):
    %s = stablehlo.add %p, %q : tensor<f32> stablehlo.return %s : tensor<f32>})"""
AT_LEAST = """{^bb0(%u: tensor<f32>, %v: tensor<f32>):
    %t = stablehlo.compare GE, %u, %v : (tensor<f32>, tensor<f32>) -> tensor<i1> stablehlo.return %t : tensor<i1>}"""
RAGGED = """{{ragged_dot_dimension_numbers =
    #chlo.ragged_dot<lhs_contracting_dimensions = [1], lhs_ragged_dimensions = [{}], {}>}}"""
CASES |= {
    "map": lambda: one_op("stablehlo.map", ADD + " {dimensions = array<i64: 0, 1>}", F, a, b),
    "plain_dot": lambda: one_op("stablehlo.dot", "", "tensor<5xf32>", a, numbers(6)),
    "sum_from_five": lambda: one_op(
        "stablehlo.reduce", ADD + " {dimensions = array<i64: 0>}", "tensor<6xf32>", a, np.float32(5)
    ),
    "window_from_five": lambda: one_op(
        "stablehlo.reduce_window",
        ADD + " {window_dimensions = array<i64: 2, 3>, padding = dense<[[1, 1], [0, 0]]> : tensor<2x2xi64>}",
        "tensor<6x4xf32>",
        a,
        np.float32(5),
    ),
    "padded_select_and_scatter": lambda: one_op(
        "stablehlo.select_and_scatter",
        f"({AT_LEAST}, {ADD[1:]} {{window_dimensions = array<i64: 3, 3>, padding = dense<1> : tensor<2x2xi64>}}",
        F,
        np.where(a < 2, -np.inf, a),
        b,
        np.float32(1),
    ),
    "reversed_kernel": lambda: module(
        "%r = stablehlo.convolution(%0, %1) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {reverse = [true]}"
        " {batch_group_count = 1 : i64, feature_group_count = 1 : i64}"
        " : (tensor<1x7x1xf32>, tensor<3x1x1xf32>) -> tensor<1x5x1xf32>",
        ["tensor<1x5x1xf32>"],
        numbers(1, 7, 1),
        np.float32([1, 2, 5]).reshape(3, 1, 1),
    ),
    "cholesky": lambda: module(
        "%l = stablehlo.cholesky %0, lower = true : tensor<5x3x3xf32>\n"
        '%r = "stablehlo.triangular_solve"(%l, %1) {left_side = true, lower = true, unit_diagonal = false,'
        " transpose_a = #stablehlo<transpose NO_TRANSPOSE>}"
        " : (tensor<5x3x3xf32>, tensor<5x3x4xf32>) -> tensor<5x3x4xf32>",
        ["tensor<5x3x4xf32>"],
        spd,
        normal(5, 3, 4),
    ),
}


def _ragged(dim, fields, result, *args):
    text, _ = one_op("chlo.ragged_dot", RAGGED.format(dim, fields), result, *args)
    return text, args, [ragged_dot_by_masks(*args)]


CASES["ragged_rows"] = lambda: _ragged(
    0,
    "rhs_contracting_dimensions = [1], rhs_group_dimensions = [0]",
    "tensor<7x2xf32>",
    numbers(7, 4),
    numbers(3, 4, 2),
    np.int32([2, 0, 4]),
)
CASES["ragged_contraction"] = lambda: _ragged(
    1, "rhs_contracting_dimensions = [0]", "tensor<3x2x4xf32>", numbers(2, 7), numbers(7, 4), np.int32([1, 3, 3])
)


def _shard_map():
    mapped = jax.shard_map(
        lambda t: lax.psum(t, "y") + lax.axis_index("x"), mesh=mesh_of(x=2, y=3), in_specs=P("x", "y"), out_specs=P("x")
    )
    x = numbers(4, 6)
    want = x.reshape(4, 3, 2).sum(1) + np.float32([[0], [0], [1], [1]])
    return jax.jit(lambda x: mapped(x * 2 - x)).lower(x).as_text(), (x,), [want]


CASES["shard_map"] = _shard_map


def elementwise(name):
    """A module of the one op `name`."""
    short, x, y = name.split(".")[1], normal(5) * 0.4 + 0.6, normal(5, seed=1) + 2
    if re.fullmatch(r"and|or|xor|shift_\w+|mulhi", short):
        return one_op(name, "", "tensor<5xi32>", ints(5), abs(ints(5, seed=1)))
    if short in ("not", "popcnt", "count_leading_zeros"):
        return one_op(name, "", "tensor<5xi32>", ints(5))
    if short.startswith("is_"):
        return one_op(name, "", "tensor<5xi1>", infinite(x))
    special = {
        "compare": ("{comparison_direction = #stablehlo<comparison_direction LT>}", "tensor<5xi1>", x, y - 2),
        "complex": ("", "tensor<5xcomplex<f32>>", x, y),
        "convert": ("", "tensor<5xi32>", y),
        "conj": ("", "tensor<5xcomplex<f32>>", waves(5)),
        "real": ("", "tensor<5xf32>", waves(5)),
        "imag": ("", "tensor<5xf32>", waves(5)),
        "select": ("", "tensor<5xf32>", x > 0.6, x, y),
        "clamp": ("", "tensor<5xf32>", x, y, x + 1),
        "fma": ("", "tensor<5xf32>", x, y, x + 1),
        "reduce_precision": ("{exponent_bits = 5 : i32, mantissa_bits = 3 : i32}", "tensor<5xf32>", x),
    }
    binary = re.fullmatch(
        r"add|atan2|divide|m..imum|multiply|power|remainder|subtract|next_after|polygamma|zeta", short
    )
    return one_op(name, *special.get(short, ("", "tensor<5xf32>", *((np.ceil(y), abs(x)) if binary else (x,)))))

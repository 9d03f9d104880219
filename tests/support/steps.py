"""The steps of random programs. Each takes a source of choices and an array, and gives an array.

Values stay small whole numbers, which makes results exact in any order of summing. A step that returns a list gives
results of the program that are never used again, since they are inexact or large. One that raises is left out.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from tests.support import mesh_of, numbers

SIZES = [0] + [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16] * 4
FLOATS = ["bfloat16", "float16", "float4_e2m1fn", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn"]
FLOATS += ["float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (2, 4, 8, 16, 32)]
DTYPES = ["float32"] * 16 + ["int32", "bfloat16", "bool", "complex64"] * 3 + FLOATS + INTEGERS
WIDE_DTYPES = ["float64", "int64", "uint64", "complex128"] * 4
KEY_TYPES = ["threefry2x32", "rbg", "unsafe_rbg"]
STEPS, MOVES = [], []


def patterns(*shape, dtype, seed):
    """Any bits. Most are at the ends of the exponent's range: zeros, subnormals, infinities and NaNs, of both signs."""
    dtype, rng = jnp.dtype(dtype), np.random.default_rng([seed, *shape])
    if dtype.kind == "c":
        return patterns(*shape, 2, dtype=jnp.finfo(dtype).dtype, seed=seed).view(dtype).reshape(shape)
    if not jnp.issubdtype(dtype, jnp.floating):
        return numbers(*shape, dtype=dtype, seed=seed)
    info, size = jnp.finfo(dtype), int(np.prod(shape))
    fraction = rng.integers(0, 1 << info.nmant, size, np.uint64) * rng.integers(0, 2, size, np.uint64)
    exponent = rng.choice(np.array([0, 0, 1, (1 << info.nexp) - 1], np.uint64), size)
    sign = rng.integers(0, 1 << info.bits - info.nexp - info.nmant, size, np.uint64)
    whole = (sign << info.nexp | exponent) << info.nmant | fraction
    return whole.astype(f"u{dtype.itemsize}").view(dtype).reshape(shape)


class Draw(random.Random):
    """`new` asks for one more argument of the program, and `fill` makes its elements.

    `axes` are those of the mesh. With `one_device`, a `shard_map` is written as a `vmap` over its tiles.
    """

    def __init__(self, seed, new, fill, axes, one_device):
        super().__init__(seed)
        self.new, self.fill, self.axes, self.one_device = new, fill, axes, one_device

    def like(self, x, shape=None):
        return self.new(self.fill(*(x.shape if shape is None else shape), dtype=x.dtype, seed=self.getrandbits(16)))

    def ids(self, shape, size):
        dtype = self.choice(["int32", "int32", "int32", "uint8", "int8", "uint32"])
        dtype = dtype if size < 120 else "int32"  # XLA's own bounds check would overflow on one device.
        low = 0 if dtype.startswith("u") else -2
        return self.new(np.random.default_rng(self.getrandbits(16)).integers(low, size + 2, shape).astype(dtype))

    def dim(self, x):
        return self.randrange(x.ndim)

    def dims(self, x):
        return tuple(sorted(self.sample(range(x.ndim), self.randint(1, x.ndim))))

    def dtype(self):
        return self.choice(DTYPES + WIDE_DTYPES * jax.config.jax_enable_x64)

    def on_tiles(self, body, axis, *arrays):
        """`body` on the tiles that `axis` cuts from the first dimension."""
        if not self.one_device:
            specs = {"in_specs": P(axis), "out_specs": P(axis)}
            return jax.shard_map(body, mesh=mesh_of(**self.axes), **specs, check_vma=False)(*arrays)
        tiles = [x.reshape(self.axes[axis], -1, *x.shape[1:]) for x in arrays]
        return jax.vmap(body, axis_name=axis)(*tiles).reshape(arrays[0].shape)


def step(fn):
    STEPS.append(fn)
    return fn


def move(fn):
    """A step that only moves data, and so must keep every bit."""
    MOVES.append(fn)
    return step(fn)


def is_real(x):
    return x.dtype.kind != "c"


_EXACT = [*map(jnp.dtype, ["float32", "int32", "complex64", "int8", "uint16", "uint32", *WIDE_DTYPES])]


def wide(x):
    """A type in which small sums are exact."""
    return x if x.dtype in _EXACT else x.astype(jnp.float32)


def small(x):
    return lax.rem(x, jnp.asarray(5, x.dtype)) if is_real(x) else lax.complex(small(x.real), small(x.imag))


def real(x):
    return x if is_real(x) else x.real


@step
def elementwise(r, x):
    y = r.like(x) if r.random() < 0.6 else x
    if x.dtype == bool:
        return x ^ y
    return r.choice([jnp.add, jnp.subtract, lambda x, y: jnp.where(real(y) > 0, x, y), lambda x, _: x * 2])(x, y)


@step
def convert(r, x):
    return abs(small(wide(real(x)))).astype(r.dtype())


@move
def transpose(r, x):
    return x.transpose(r.sample(range(x.ndim), x.ndim))


@move
def broadcast(r, x):
    dim = r.randint(0, x.ndim)
    return jnp.repeat(jnp.expand_dims(x, dim), r.choice(SIZES[:6]), dim)


@move
def reshape(r, x):
    shape, rest = [], x.size
    for _ in range(r.randint(0, 2)):
        shape.append(r.choice([n for n in range(1, rest + 1) if rest % n == 0] or [2]))
        rest //= shape[-1]
    return x.reshape(*shape, rest)


@move
def cut(r, x):
    bounds = [sorted((r.randint(0, n // 2), r.randint(n // 2, n))) if r.random() < 0.6 else (0, n) for n in x.shape]
    return lax.slice(x, *zip(*bounds, strict=True), [r.choice([1, 1, 1, 2, 3]) for _ in x.shape])


@move
def pad(r, x):
    config = [
        (r.randint(-1, 3), r.randint(-1, 3), r.choice([0, 0, 1, 2])) if r.random() < 0.6 else (0, 0, 0) for _ in x.shape
    ]
    return lax.pad(x, r.choice([np.zeros((), x.dtype), np.ones((), x.dtype), r.like(x, ())]), config)


@move
def rearrange(r, x):
    dim, width = r.dim(x), [(r.randint(0, 2), r.randint(0, 2)) for _ in x.shape]
    return r.choice(
        [
            lambda: lax.rev(x, r.dims(x)),
            lambda: jnp.roll(x, r.randint(-9, 9), dim),
            lambda: jnp.roll(x, r.ids((), 20).astype(int), dim),
            lambda: jnp.pad(x, width, r.choice(["wrap", "reflect", "edge", "symmetric"])),
        ]
    )()


@move
def concatenate(r, x):
    dim = r.dim(x)
    parts = [
        x,
        r.like(x, [r.choice(SIZES) if d == dim else n for d, n in enumerate(x.shape)]),
        jnp.ones_like(x),
        jnp.flip(x, r.dim(x)),
    ]
    return jnp.concatenate(r.choices(parts, k=r.randint(2, 3)), dim)


@step
def stencil(r, x):
    x, dims = wide(x), r.dims(x)
    shifted = [
        x[
            tuple(
                slice(s, n - 2 + s) if d in dims else slice(None)
                for d, n in enumerate(x.shape)
                for s in [r.randint(0, 2)]
            )
        ]
        for _ in range(3)
    ]
    inner, total = (
        tuple(slice(1, -1) if d in dims else slice(None) for d in range(x.ndim)),
        shifted[0] + shifted[1] - shifted[2],
    )
    padded = jnp.pad(total, [(d in dims, d in dims) for d in range(x.ndim)] * np.ones((1, 1), int))
    return r.choice([x.at[inner].set(total), x.at[inner].add(total), total, padded])


@move
def dynamic(r, x):
    sizes = [r.randint(min(n, 1), n) if r.random() < 0.6 else n for n in x.shape]
    starts = [r.ids((), n).astype(int) if r.random() < 0.6 else r.randint(0, n) for n in x.shape]
    if r.random() < 0.5:
        return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
    return lax.dynamic_update_slice(x, r.like(x, sizes), starts, allow_negative_indices=False)


@step
def reduce(r, x):
    dims = r.dims(x)
    return r.choice(
        [
            lambda: small(wide(x).sum(dims)),
            lambda: wide(x).sum(dims),
            lambda: jnp.sign(real(x).astype(jnp.float32)).astype(real(x).dtype).prod(dims),
            lambda: real(x).max(dims),
            lambda: real(x).min(dims),
            lambda: jnp.argmin(real(x), dims[0]),
            lambda: lax.reduce_or(real(x).astype(int), dims),
        ]
    )()


@step
def dot(r, x):
    x, order, n = wide(x), r.sample(range(x.ndim), x.ndim), r.randint(0, x.ndim)
    contracted, batch = order[:n], order[n:][: r.randint(0, 1)]
    y = r.like(x, [*(x.shape[d] for d in batch + contracted), r.choice(SIZES)])
    z = lax.dot_general(x, y, ((contracted, range(len(batch), len(batch) + n)), (batch, range(len(batch)))))
    return r.choice([small, lambda z: z, lambda z: sum(jnp.split(z + 1, 2, -1))])(z)


def looked_up(r, x):
    """A gather's result, its indices, and its dimension numbers."""
    order = r.sample(range(x.ndim), x.ndim)
    batching = sorted(order[1 : r.randint(1, 2)]) if r.random() < 0.4 else []
    indexed = [d for d in order if d not in batching][: r.randint(1, 2)]
    sizes = [
        1 if d in batching else r.choice([1, 1, n, r.randint(1, n)]) if d in indexed else r.choice([n, n, n, 1])
        for d, n in enumerate(x.shape)
    ]
    collapsed = [d for d in range(x.ndim) if d not in batching and sizes[d] == 1 and r.random() < 0.7]
    rows = [*(x.shape[d] for d in batching), *(r.choice(SIZES[:8]) for _ in range(r.randint(0, 2)))]
    ids, spanned = r.ids((*rows, len(indexed)), max(x.shape)), x.ndim - len(collapsed) - len(batching)
    window = sorted(r.sample(range(len(rows) + spanned), spanned))
    fields = tuple(map(tuple, (window, collapsed, indexed, batching, range(len(batching)))))
    return lax.gather(x, ids, lax.GatherDimensionNumbers(*fields), sizes, mode="promise_in_bounds"), ids, fields


@move
def gather(r, x):
    return looked_up(r, x)[0]


@step
def scatter(r, x):
    found, ids, fields = looked_up(r, x)
    scatter = r.choice([lax.scatter_add, lax.scatter_add, lax.scatter_max, lax.scatter_min])
    x = wide(x) if scatter is lax.scatter_add else real(x)
    return scatter(x, ids, r.like(x, found.shape), lax.ScatterDimensionNumbers(*fields), mode="drop")


@move
def rows(r, x):
    ids = r.ids(x.shape[:1], x.shape[1])
    return r.choice([lambda at: at.get(mode="clip"), lambda at: at.set(np.ones((), x.dtype), mode="drop")])(
        x.at[jnp.arange(len(x)), ids]
    )


def window_of(r, shape):
    return [[r.choice(choices) for _ in shape] for choices in ([1, 2, 3], [1, 1, 2, 3], [1, 1, 1, 2], [1, 1, 1, 2])]


@step
def convolution(r, x):
    x = small(wide(real(x))).astype(jnp.float32)
    x = x.reshape(x.shape + (1,) * (3 - x.ndim))
    lhs, rhs, out = (tuple(r.sample(range(x.ndim), x.ndim)) for _ in range(3))
    space, kind = [x.shape[d] for d in lhs[2:]], r.choice([0, 0, 1, 2])
    groups = r.choice([n for n in range(1, 7) if x.shape[lhs[kind - 1]] % n == 0]) if kind else 1
    extents, strides, holes, gaps = window_of(r, space)
    extents = [r.choice([e, e, n]) for e, n in zip(extents, space, strict=True)]
    sizes = [groups * r.randint(1, 3), x.shape[lhs[1]] // (groups if kind == 2 else 1), *extents]
    kernel = r.like(x, [sizes[rhs.index(d)] for d in range(x.ndim)])
    padding, counts = (
        [(r.randint(0, 3), r.randint(0, 3)) for _ in space],
        [groups if kind == k else 1 for k in (2, 1)],
    )
    if 0 in x.shape:
        raise ValueError
    return small(
        lax.conv_general_dilated(
            x, kernel, strides, padding, holes, gaps, lax.ConvDimensionNumbers(lhs, rhs, out), *counts
        )
    )


@step
def pool(r, x):
    x = jnp.atleast_1d(real(x).astype(jnp.float32))  # XLA aborts on the gradient of a pool without dimensions.
    extents, strides, holes, gaps = window_of(r, x.shape)
    padding = [(r.randint(0, e - 1), r.randint(0, e - 1)) for e in extents]
    if r.random() < 0.4:
        pooled, back = jax.vjp(lambda x: lax.reduce_window(x, -np.inf, lax.max, extents, strides, padding), x)
        return back(r.like(pooled))[0]
    init, op = r.choice([(0.0, lax.add), (-np.inf, lax.max)])
    return jnp.clip(lax.reduce_window(x, init, op, extents, strides, padding, holes, gaps), -9, 9)


@step
def along(r, x):
    dim, backward = r.dim(x), r.random() < 0.5
    return r.choice(
        [
            lambda: small(lax.cumsum(wide(x), dim, backward)),
            lambda: lax.cummin(wide(real(x)), dim, backward),
            lambda: small(lax.associative_scan(jnp.add, wide(x), backward, dim)),
            lambda: jnp.sort(real(x), dim),
            lambda: jnp.argsort(real(x), dim, descending=backward),
            lambda: r.choice(lax.top_k(abs(wide(real(x))).astype(real(x).dtype), r.randint(1, x.shape[-1]))),
        ]
    )()


@step
def spectrum(r, x):
    dims, x = r.dims(x)[-3:], wide(x).astype(jnp.complex64)
    if 0 in x.shape or x.shape[dims[-1]] == 1:
        raise ValueError
    return [
        r.choice([jnp.fft.fftn, jnp.fft.ifftn, lambda x, axes: jnp.fft.rfftn(x.real, axes=axes), jnp.fft.irfftn])(
            x, axes=dims
        )
    ]


@step
def control(r, x):
    x = wide(x)
    y, n, dim = r.like(x), r.ids((), 2).astype(int) % 4, r.dim(x)
    return r.choice(
        [
            lambda: lax.fori_loop(0, r.choice([n, 2]), lambda _, v: jnp.roll(v, 1, dim) + y, x),
            lambda: lax.scan(
                lambda total, row: (total + row.sum(), row - total), jnp.zeros((), x.dtype), x.astype(x.dtype)
            )[1],
            lambda: lax.switch(n, [lambda: x + y, lambda: jnp.flip(x, dim), lambda: jnp.zeros_like(x)]),
            lambda: lax.optimization_barrier((x, y))[0],
        ]
    )()


@move
def choose(r, x):
    y, n, dim = r.like(x), r.ids((), 2).astype(int) % 3, r.dim(x)
    return r.choice(
        [
            lambda: jnp.where(r.ids(x.shape, 0) > 0, x, y),
            lambda: lax.switch(n, [lambda: x, lambda: jnp.flip(y, dim), lambda: jnp.zeros_like(x)]),
            lambda: lax.scan(lambda last, row: (row, last), y[0], x)[1],
            lambda: lax.fori_loop(0, n, lambda _, pair: (pair[1], jnp.roll(pair[0], 1, dim)), (x, y))[0],
        ]
    )()


def nested(r, depth):
    """A function of (n, a, b) made of loops and branches, which use values from every level around them."""
    if not depth:
        return r.choice([lambda n, a, b: a - b, lambda n, a, b: a + 2 * b, lambda n, a, b: jnp.maximum(a, b + 1)])
    inner, other = nested(r, depth - 1), nested(r, 0)
    return r.choice(
        [
            lambda n, a, b: lax.cond(n > 0, lambda: inner(n, a, b), lambda: other(n, b, a)),
            lambda n, a, b: lax.switch(n, [lambda: other(n, a, b), lambda: inner(n, b, a), lambda: inner(n, a, b)]),
            lambda n, a, b: lax.fori_loop(0, 2, lambda i, v: small(inner(n + i, v, b)), a),
            lambda n, a, b: lax.fori_loop(0, n, lambda i, v: small(inner(i, a, v) - b), b),
        ]
    )


@step
def regions(r, x):
    x = small(wide(real(x)))
    return nested(r, r.randint(1, 3))(r.ids((), 2).astype(int) % 3, x, r.like(x))


@step
def manual(r, x):
    """A `shard_map`. Half the time its twin is there too, with two values swapped inside a branch."""
    axis = r.choice(sorted(r.axes))
    x, size = small(real(x).astype(jnp.float32)), r.axes[axis]
    x = jnp.resize(x, (size * r.randint(1, 2), *x.shape[1:]))
    if not x.size:
        raise ValueError
    y, inner = r.like(x), nested(r, r.randint(0, 1))
    exchange = r.choice(
        [
            lambda t: t,
            lambda t: t + lax.psum(t, axis),
            lambda t: t - lax.axis_index(axis).astype(t.dtype),
            lambda t: lax.ppermute(t, axis, [(i, (i + 1) % size) for i in range(size)]),
            lambda t: lax.all_gather(t, axis)[-1] - t,
        ]
    )

    def mapped(swap):
        def body(a, b):
            n = a.sum().astype(int) % 3
            return exchange(lax.cond(n < 2, lambda a, b: inner(n, *(b, a) if swap else (a, b)), jnp.add, a, b))

        return r.on_tiles(body, axis, x, y)

    return small(mapped(False) + 2 * mapped(True) if r.random() < 0.5 else mapped(False))


@step
def draws(r, x):
    """Several draws from one key. They differ in shape, in type or not at all."""
    kind = r.choice(KEY_TYPES)
    key = jax.random.wrap_key_data(r.ids((2 if kind == "threefry2x32" else 4,), 99).astype(jnp.uint32), impl=kind)
    shapes = [x.shape, r.choice([x.shape, x.shape[::-1], (r.choice(SIZES),)])]
    dtypes = [jnp.uint32, r.choice([jnp.uint32, jnp.uint8])]
    if r.random() < 0.3:
        keys = jax.random.split(key, r.choice(SIZES[1:]))
        return [jax.random.key_data(keys[::-1])]
    return [jax.random.bits(key, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


class NearDraw(Draw):
    """It makes the choices of `first` and takes its arguments, but for the one choice that is `changed`."""

    def __init__(self, seed, first, changed, arguments):
        super().__init__(seed, self.same_if_it_fits, first.fill, first.axes, first.one_device)
        self.first, self.left, self.arguments = first, changed, iter(arguments)

    def same_if_it_fits(self, value):
        earlier = next(self.arguments, None)
        fits = earlier is not None and (earlier.shape, earlier.dtype) == (value.shape, value.dtype)
        return earlier if fits else self.first.new(value)

    def choice(self, options):
        return options[self.randrange(len(options))]

    def randrange(self, start, stop=None):
        span = range(start) if stop is None else range(start, stop)
        self.left -= 1
        return span[(super().randrange(len(span)) + (self.left == 0)) % len(span)]


@step
def twins(r, x):
    """One step twice, on the same operands and with one choice changed: ops that a careless key would merge."""
    chosen, seed, arguments = r.choice([s for s in STEPS if s is not twins]), r.getrandbits(32), []

    def recorded(value):
        arguments.append(r.new(value))
        return arguments[-1]

    first = chosen(Draw(seed, recorded, r.fill, r.axes, r.one_device), x)
    second = chosen(NearDraw(seed, r, r.randint(1, 6), arguments), x)
    return jax.tree.leaves([first, second])

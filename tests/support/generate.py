"""Random programs: ops, shapes, element types, a mesh, and a forced option for every op.

A program is a list of seeds, one for each step, so that a failure can be shrunk by leaving steps out. Values stay small
whole numbers, which makes results exact in any order of summing. What is inexact is returned, but never used again.
"""

import math
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from support import assert_same, numbers
from support.forced import Forced, on_one_device

MESHES = [
    {"x": 2},
    {"x": 3},
    {"x": 4},
    {"x": 5},
    {"x": 8},
    {"x": 2, "y": 2},
    {"x": 2, "y": 3},
    {"x": 4, "y": 2},
    {"x": 2, "y": 2, "z": 2},
]
DTYPES = (
    ["float32"] * 8 + ["int32"] * 3 + ["bfloat16", "float16", "int8", "uint8", "uint32", "int16", "bool", "complex64"]
)
DTYPES += ["float8_e4m3fn", "float8_e5m2"]
SIZES = [0] + [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16] * 4
STEPS = []


class Recipe(NamedTuple):
    seed: int
    steps: tuple[int, ...]
    unsplit: frozenset[int] = frozenset()  # sites that get their first option


def recipe(seed):
    rng = random.Random(seed)
    return Recipe(seed, tuple(rng.getrandbits(32) for _ in range(rng.randint(1, 5))))


class Draw(random.Random):
    """`new` asks for one more argument of the program."""

    def __init__(self, seed, new):
        super().__init__(seed)
        self.new = new

    def like(self, x, shape=None):
        return self.new(numbers(*(x.shape if shape is None else shape), dtype=x.dtype, seed=self.getrandbits(16)))

    def ids(self, shape, size):
        dtype = self.choice(["int32", "int32", "int32", "uint8", "int8", "uint32"])
        dtype = dtype if size < 120 else "int32"  # XLA's own bounds check would overflow on one device.
        low = 0 if dtype.startswith("u") else -2
        return self.new(np.random.default_rng(self.getrandbits(16)).integers(low, size + 2, shape).astype(dtype))

    def dim(self, x):
        return self.randrange(x.ndim)

    def dims(self, x):
        return tuple(sorted(self.sample(range(x.ndim), self.randint(1, x.ndim))))


def step(fn):
    STEPS.append(fn)
    return fn


def is_real(x):
    return x.dtype.kind != "c"


def wide(x):
    """A type in which small sums are exact."""
    return x if x.dtype in (jnp.float32, jnp.int32, jnp.complex64, jnp.int8, jnp.uint32) else x.astype(jnp.float32)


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
    return abs(small(wide(real(x)))).astype(r.choice(DTYPES))


@step
def transpose(r, x):
    return x.transpose(r.sample(range(x.ndim), x.ndim))


@step
def broadcast(r, x):
    dim = r.randint(0, x.ndim)
    return jnp.repeat(jnp.expand_dims(x, dim), r.choice(SIZES[:6]), dim)


@step
def reshape(r, x):
    shape, rest = [], x.size
    for _ in range(r.randint(0, 2)):
        shape.append(r.choice([n for n in range(1, rest + 1) if rest % n == 0] or [2]))
        rest //= shape[-1]
    return x.reshape(*shape, rest)


@step
def cut(r, x):
    bounds = [sorted((r.randint(0, n // 2), r.randint(n // 2, n))) if r.random() < 0.6 else (0, n) for n in x.shape]
    return lax.slice(x, *zip(*bounds, strict=True), [r.choice([1, 1, 1, 2, 3]) for _ in x.shape])


@step
def pad(r, x):
    config = [
        (r.randint(-1, 3), r.randint(-1, 3), r.choice([0, 0, 1, 2])) if r.random() < 0.6 else (0, 0, 0) for _ in x.shape
    ]
    return lax.pad(x, r.choice([np.zeros((), x.dtype), np.ones((), x.dtype), r.like(x, ())]), config)


@step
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


@step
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


@step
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


@step
def index(r, x):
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
    found = lax.gather(x, ids, lax.GatherDimensionNumbers(*fields), sizes, mode="promise_in_bounds")
    if r.random() < 0.4:
        return found
    scatter = r.choice([lax.scatter_add, lax.scatter_add, lax.scatter_max, lax.scatter_min])
    x = wide(x) if scatter is lax.scatter_add else real(x)
    return scatter(x, ids, r.like(x, found.shape), lax.ScatterDimensionNumbers(*fields), mode="drop")


@step
def rows(r, x):
    ids = r.ids(x.shape[:1], x.shape[1])
    return r.choice([lambda at: at.get(mode="clip"), lambda at: at.set(1, mode="drop")])(x.at[jnp.arange(len(x)), ids])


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


def build(recipe):
    """The module's text, its arguments, and the names of the steps that it took."""
    rng, taken, values = random.Random(recipe.seed), [], []
    shape = [rng.choice(SIZES) for _ in range(rng.choice([1, 2, 2, 2, 3, 3]))]
    first = numbers(*shape, dtype=rng.choice(DTYPES), seed=recipe.seed)

    def attempt(seed, pool, new):
        r = Draw(seed, new)
        chosen = r.choice(STEPS)
        return chosen.__name__, chosen(r, pool[-1] if r.random() < 0.7 else r.choice(pool))

    def program(*args):
        pending = iter(args)
        pool, inexact = [next(pending)], []
        for seed in taken:
            result = attempt(seed, pool, lambda _: next(pending))[1]
            inexact += result if isinstance(result, list) else []
            pool += [] if isinstance(result, list) else [result]
        return [*pool[1:][-1:], *pool[1:-1][: recipe.seed % 2], *inexact]

    pool, names = [jax.ShapeDtypeStruct(first.shape, first.dtype)], []
    for seed in recipe.steps:
        asked, name = [], []

        def trial(*pool, seed=seed, asked=asked, name=name):
            name[:], result = (lambda pair: ([pair[0]], pair[1]))(
                attempt(seed, pool, lambda v: (asked.append(v), jnp.asarray(v))[1])
            )
            return result

        try:
            result = jax.eval_shape(trial, *pool)
        except (TypeError, ValueError, IndexError, ZeroDivisionError):
            continue  # The step does not suit this operand.
        if isinstance(result, list) or (math.prod(result.shape) <= 2000 and result.ndim <= 4):
            taken, values, names = [*taken, seed], values + asked, names + name
            pool += [] if isinstance(result, list) else [result]
    args = [first, *values]
    return jax.jit(program, keep_unused=True).lower(*args).as_text(), args, names


def failure(recipe):
    """What goes wrong under the recipe's options; None if nothing does, or if XLA cannot run it on one device."""
    text, args, _ = build(recipe)
    try:
        want = on_one_device(text, args)
    except jax.errors.JaxRuntimeError:
        return None
    rng = random.Random(recipe.seed + 1)
    try:
        forced = Forced(text, **rng.choice(MESHES))
        drawn = [rng.randrange(len(menu)) for menu in forced.menus]
        if want:
            (got,) = forced.run([[0 if site in recipe.unsplit else label for site, label in enumerate(drawn)]], args)
            assert_same(got, want)
    except Exception as error:
        return error
    return None


def shrink(recipe):
    """Leave out steps, and then splits, for as long as it still fails."""
    for seed in reversed(recipe.steps):
        fewer = recipe._replace(steps=tuple(s for s in recipe.steps if s != seed))
        recipe = fewer if failure(fewer) else recipe
    for site in range(min(build(recipe)[0].count(" = "), 60)):
        simpler = recipe._replace(unsplit=recipe.unsplit | {site})
        recipe = simpler if failure(simpler) else recipe
    return recipe


def describe(recipe):
    text, _, names = build(recipe)
    rng = random.Random(recipe.seed + 1)
    lines = [f"{recipe} ({', '.join(names)})", f"{failure(recipe)!r}"[:600], text]
    try:
        forced = Forced(text, **rng.choice(MESHES))
    except Exception:
        return "\n".join(lines)
    for i, (site, menu) in enumerate(zip(forced.graph.sites, forced.menus, strict=True)):
        option = menu[rng.randrange(len(menu))]
        if i not in recipe.unsplit and any(option.placement):
            lines.append(
                f"{forced.mesh}: {site.op.name} {option.rule.strategy} "
                f"{[str(s) for s in option.operands + option.results]}"
            )
    return "\n".join(lines)

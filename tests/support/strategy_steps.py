"""Steps of random programs for the strategies that people write by hand. A recipe takes them as its `favoured` steps.

They keep the conventions of `tests.support.steps`.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from tests.support.steps import real, small, wide


def merged(r, x):
    """`x` with a run of its dimensions merged, where that run starts, and a function that merges another such array."""
    if x.ndim < 2:
        x = r.like(x, (*x.shape, r.choice([2, 3, 5])))
    start = r.randrange(x.ndim - 1)
    stop = r.randint(start + 2, x.ndim)
    shape = (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])
    x = small(wide(x))
    return x, start, lambda y: y.reshape(shape)


def flat_reduction(r, x):
    x, dim, merge = merged(r, x)
    flat = merge(x) + r.choice([1, merge(r.like(x)), lax.broadcasted_iota(x.dtype, merge(x).shape, dim)])
    return small(r.choice([jnp.sum, jnp.max, jnp.argmax, jnp.argmin])(real(flat), r.choice([dim, dim, r.dim(flat)])))


def flat_product(r, x):
    x, dim, merge = merged(r, x)
    flat = merge(x)
    if r.random() < 0.5:
        return small(jnp.tensordot(flat, merge(r.like(x)), (dim, dim)))
    return small(jnp.vdot(flat, r.choice([merge(r.like(x)), r.like(flat), flat])))


def flat_scatter(r, x):
    x, dim, merge = merged(r, x)
    bins = r.choice([1, 3, 8])
    ids = merge(r.ids(x.shape, bins))
    if r.random() < 0.3:
        return small(jnp.take(r.like(x, (bins,)), ids, mode="clip").reshape(x.shape))
    if r.random() < 0.3:
        return small(jax.vmap(lambda i, v: jnp.zeros(bins, x.dtype).at[i].add(v), dim)(ids, merge(x)))
    at = r.like(x, (bins,)).at[ids]
    return small(r.choice([at.add, at.max])(merge(x)))


def flat_index(r, x):
    x, dim, merge = merged(r, x)
    flat = merge(x)
    if r.random() < 0.4:
        return lax.dynamic_slice(flat, [r.ids((), size).astype("int32") for size in flat.shape], (1,) * flat.ndim)
    ids = r.ids((r.choice([1, 7]),), flat.shape[dim])
    index = (*[r.choice([slice(None), ids])] * dim, ids)
    wraps = r.random() < 0.5
    return small(flat.at[index].add(r.like(flat[index]), wrap_negative_indices=wraps)).reshape(x.shape)


def flat_round_trip(r, x):
    x, _, merge = merged(r, x)
    other = merge(r.like(x))
    stacked_dim = r.randint(0, other.ndim)

    def turned(v):
        return small(jnp.stack([v * other, v], stacked_dim).sum(stacked_dim))

    def looped(v):
        last, stacked = lax.scan(lambda v, _: (turned(v), v), v, length=2)
        return small(last + stacked[1])

    def branched(v):
        return lax.cond(real(v).sum() > 0, turned, lambda v: lax.optimization_barrier(v.T).T, v)

    return r.choice([turned, looped, branched])(merge(x)).reshape(x.shape)


def rows_that_finish(r, x):
    """Each row takes its own number of trips, and one that is not a number never ends."""
    x = small(wide(x))
    depth = r.randint(1, min(x.ndim, 2))
    change = r.choice([lambda v: v + 1, lambda v: v + v.sum(), lambda v: jnp.roll(v, 1), lambda v: v[::-1] * 2])
    is_nested = r.random() < 0.3

    def counted_down(left, row, change):
        def trip(state):
            return state[0] - 1, small(change(state[1]))

        return lax.while_loop(lambda state: state[0] != 0, trip, (left, row))[1]

    def solve(left, row):
        if is_nested:
            return counted_down(left, row, lambda v: counted_down(1.0 + (real(v).sum() > 0), v, change))
        return counted_down(left, row, change)

    for _ in range(depth):
        solve = jax.vmap(solve)
    return solve(abs(r.like(jnp.zeros(x.shape[:depth], "float32"))), x)


def rows_that_wait(r, x):
    """Finished rows are left alone, but whether a row is finished depends on the others."""
    x = small(real(wide(x))).astype("float32")
    dim = r.dim(x)
    goal = r.choice([lambda v: jnp.roll(v, 1, dim), lambda v: v.max(dim, keepdims=True), lambda v: 2])
    return lax.while_loop(lambda v: (v < goal(v)).any(), lambda v: jnp.where(v < goal(v), v + 1, v), x)


def long_matrix(r, x):
    """A factorisation of a well-conditioned matrix, which depends on `x`. Singular vectors are compared by products."""
    short = r.randint(1, 3)
    shape = (*r.choice([(), (), (3,)]), r.choice([7, 16, 25, 33]), short)
    dtype = wide(x).dtype if jnp.issubdtype(wide(x).dtype, jnp.inexact) else "float32"
    a = r.like(jnp.zeros((), dtype), shape) + 20 * jnp.eye(*shape[-2:], dtype=dtype) * r.choice([1, -1])
    a += (real(wide(x)).sum() > 0) * (1j if a.dtype.kind == "c" else 1)
    a = r.choice([a, a.mT])
    kind = r.choice(["reduced", "r", "values", "vectors"])
    if kind == "values":
        return [jnp.linalg.svdvals(a)]
    if kind == "vectors":
        u, _, vt = jnp.linalg.svd(a, full_matrices=False)
        return [u @ vt]
    return jax.tree.leaves(jnp.linalg.qr(a, kind))


LONG_MATRICES = (long_matrix,)
INDEPENDENT_LOOPS = (rows_that_finish, rows_that_finish, rows_that_wait)
FLATTENING = (flat_reduction, flat_product, flat_scatter, flat_index, flat_round_trip)

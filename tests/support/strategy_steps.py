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


FLATTENING = (flat_reduction, flat_product, flat_scatter, flat_round_trip)

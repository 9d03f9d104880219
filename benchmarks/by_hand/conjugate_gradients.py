"""Conjugate gradients for a screened Poisson equation, on a periodic field that is split by rows and by columns."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from by_hand.contest import Contest, mesh_of

ITERATIONS = 50
DIAGONAL = 4.01
FIELD = P("x", "y")


def conjugate_gradients(apply, dot, b):
    """A fixed number of iterations, so that the model counts them all."""

    def iterate(_, state):
        u, residual, direction, norm = state
        applied = apply(direction)
        step = norm / dot(direction, applied)
        residual -= step * applied
        next_norm = dot(residual, residual)
        return u + step * direction, residual, residual + next_norm / norm * direction, next_norm

    return lax.fori_loop(0, ITERATIONS, iterate, (jnp.zeros_like(b), b, b, dot(b, b)))[0]


def plain(b):
    def apply(u):
        return DIAGONAL * u - jnp.roll(u, 1, 0) - jnp.roll(u, -1, 0) - jnp.roll(u, 1, 1) - jnp.roll(u, -1, 1)

    return conjugate_gradients(apply, jnp.vdot, b)


def on_a_tile(b):
    """An iteration sends the four edges of one tile, and all-reduces two numbers."""

    def shifted(u, shift, dim):
        axis = FIELD[dim]
        devices = lax.axis_size(axis)
        size = u.shape[dim]
        cut = size - 1 if shift > 0 else 1
        low, high = lax.slice_in_dim(u, 0, cut, axis=dim), lax.slice_in_dim(u, cut, size, axis=dim)
        ring = [(i, (i + shift) % devices) for i in range(devices)]
        parts = [lax.ppermute(high, axis, ring), low] if shift > 0 else [high, lax.ppermute(low, axis, ring)]
        return jnp.concatenate(parts, dim)

    def apply(u):
        return DIAGONAL * u - shifted(u, 1, 0) - shifted(u, -1, 0) - shifted(u, 1, 1) - shifted(u, -1, 1)

    def dot(u, v):
        return lax.psum(jnp.sum(u * v), ("x", "y"))

    return conjugate_gradients(apply, dot, b)


def contest(large):
    mesh = mesh_of(x=2, y=4)
    side = 16384 if large else 1024

    def inputs():
        return (jax.random.normal(jax.random.key(0), (side, side)),)

    by_hand = jax.shard_map(on_a_tile, mesh=mesh, in_specs=FIELD, out_specs=FIELD)
    return Contest(plain, by_hand, inputs, mesh, (FIELD,), FIELD, hardware="h100" if large else "cpu")

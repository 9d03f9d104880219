"""What a scan saves for its backward pass stays split, also where memory has no limit."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw

# Adding to a whole gradient at every step takes longer here than a few small collectives do.
HARDWARE = sw.Hardware(flops_per_s=6e14, bytes_per_s=1e11, latency_s=1e-5)
STEPS, BATCH, WIDTH = 256, 128, 2048


def lstm(w, xs):
    def cell(state, x):
        h, c = state
        i, f, o, u = jnp.split(jnp.concatenate([x, h], 1) @ w, 4, 1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(u)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return (lax.scan(cell, (jnp.zeros_like(xs[0]),) * 2, xs)[1] ** 2).sum()


@pytest.mark.parametrize("weights", [P(), P("data")])
def test_no_device_holds_all_activations_of_a_recurrent_cell(weights):
    def peak(memory_limit):
        layout = {"mesh": "data=8", "in_shardings": (weights, P(None, "data")), "out_shardings": weights}
        step = sw.jit(jax.grad(lstm), **layout, hardware=HARDWARE, memory_limit=memory_limit)
        shapes = (2 * WIDTH, 4 * WIDTH), (STEPS, BATCH, WIDTH)
        return step.plan(*(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)).cost.peak_memory

    whole_stack = 4 * STEPS * BATCH * WIDTH
    # With a limit, the search itself says whether the room is worth the time.
    assert peak(None) < peak("80GB") - whole_stack

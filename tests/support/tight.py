"""A small training step whose activations do not fit its limit."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import normal

HARDWARE = sw.Hardware(flops_per_s=1e10, bytes_per_s=1e10, latency_s=0, memory_bytes_per_s=1e10)
WEIGHTS = [(normal(16, 128, seed=i) / 4, normal(128, 16, seed=i) / 11) for i in range(4)]
X = normal(2048, 16)
LIMIT = 2_700_000


def layer(x, w):
    hidden = jnp.tanh(x @ w[0])
    return x + hidden @ w[1]


@jax.grad
def gradient(weights, x):
    for w in weights:
        x = layer(x, w)
    return jnp.mean(x**2)


def limited(fn=gradient, **options):
    defaults = {"mesh": {"x": 2}, "in_shardings": (P(), P("x")), "hardware": HARDWARE, "memory_limit": LIMIT}
    return sw.jit(fn, **defaults | options)

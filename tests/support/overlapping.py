"""A plan with collectives in a loop that nothing can hide, and a gather after it that a matmul can."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw

TWO_STREAMS = sw.Hardware(flops_per_s=1e12, bytes_per_s=1e10, latency_s=0, memory_bytes_per_s=1e12, streams=2)


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def layers(x, stacked, head):
    def layer(x, own):
        columns = jnp.sin(lax.with_sharding_constraint(x, P(None, "x")))
        rows = lax.with_sharding_constraint(columns, P("x"))
        return jnp.tanh(rows @ own), None

    x, _ = lax.scan(layer, x, stacked)
    whole = lax.with_sharding_constraint(x, P())
    return x @ head, whole


def plan_layers(hardware=TWO_STREAMS):
    layout = {"mesh": "x=4", "in_shardings": (P("x"), P(), P()), "out_shardings": (P("x"), P())}
    step = sw.jit(layers, **layout, hardware=hardware, method="propagate", blocks=False)
    return step.plan(f32(4096, 512), f32(6, 512, 512), f32(512, 1024))

"""A plan with a collective that is hidden, one that is not, and some in a loop."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw

TWO_STREAMS = sw.Hardware(flops_per_s=1e12, bytes_per_s=1e10, latency_s=0, memory_bytes_per_s=1e11, streams=2)


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def layers(x, stacked, w, table):
    def layer(x, own):
        own = lax.with_sharding_constraint(own, P())
        return jnp.tanh(x @ own), None

    x, _ = lax.scan(layer, x, stacked)
    whole = lax.with_sharding_constraint(table, P())
    y = jnp.sin(x @ w)
    return y @ whole


def plan_layers(hardware=TWO_STREAMS):
    ins = P("x"), P(None, None, "x"), P(), P("x")
    step = sw.jit(layers, mesh="x=4", in_shardings=ins, out_shardings=P("x"), hardware=hardware, method="propagate")
    return step.plan(f32(4096, 512), f32(6, 512, 512), f32(512, 512), f32(512, 512))

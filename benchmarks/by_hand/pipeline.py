"""A training step of scanned Llama layers on 4 hosts with slow links, beside a GPipe schedule in a `shard_map`.

The hand version keeps each stage's weights where they are, streams the batch in and out through a queue, and sends
each microbatch beside the next one's compute. Both versions checkpoint each layer.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from by_hand.contest import Contest, mesh_of
from shardwright.models import Llama

STAGES = 4


def layers_on(model, x, stack):
    return lax.scan(lambda x, w: (jax.checkpoint(model.layer)(x, w), None), x, stack)[0]


def staged(model, mesh, lag):
    """One sequence is a microbatch. Each stage follows the one before by `lag` ticks."""

    def per_stage(queue, stack):
        stage, slots = lax.axis_index("stage"), len(queue)
        delay = lag * (STAGES - 1)
        onward = [(i, i + 1) for i in range(STAGES - 1)]
        back = [(i + 1, i) for i in range(STAGES - 1)]

        def tick(state, t):
            queue, arrived, leaving = state
            head = lax.dynamic_slice_in_dim(queue, t % slots, 1)
            handed_back = lax.ppermute(head, "stage", back)
            sent = lax.ppermute(leaving, "stage", onward) if lag == 2 else None
            made = layers_on(model, jnp.where(stage == 0, head, arrived), stack)
            queue = lax.dynamic_update_slice_in_dim(
                queue, jnp.where(stage == STAGES - 1, made, handed_back), t % slots, 0
            )
            return (queue, sent, made) if lag == 2 else (queue, lax.ppermute(made, "stage", onward), leaving), None

        idle = jnp.zeros_like(queue[:1])
        queue = lax.scan(tick, (queue, idle, idle), jnp.arange(STAGES * slots + delay))[0][0]
        return jnp.roll(queue, -delay, 0)

    return jax.shard_map(per_stage, mesh=mesh, in_specs=P("stage"), out_specs=P("stage"), check_vma=False)


def contest(large):
    if large:
        model, batch, length = Llama(dtype="bfloat16"), 64, 2048
        hardware = sw.Hardware.preset("h100", devices_per_slice=1, between_hosts_bytes_per_s=3e9)
    else:
        model, batch, length = Llama(layers=8, width=256, hidden=768, heads=4, kv_heads=4), 32, 16
        hardware = sw.Hardware(flops_per_s=1e11, bytes_per_s=2e8, latency_s=1e-5)
    mesh = mesh_of(stage=STAGES)

    def step(layers):
        def loss(stack, x):
            return jnp.square(layers(x, stack).astype(jnp.float32)).mean()

        return jax.value_and_grad(loss, argnums=(0, 1))

    def inputs():
        def draw(*shape):
            return (0.05 * jax.random.normal(jax.random.key(0), shape)).astype(model.dtype)

        stack = jax.tree.map(lambda w: draw(model.layers, *w.shape), model.shapes()["layers"][0])
        return stack, draw(batch, length, model.width)

    return Contest(
        plain=step(lambda x, stack: layers_on(model, x, stack)),
        by_hand=step(staged(model, mesh, lag=hardware.streams)),
        inputs=inputs,
        mesh=mesh,
        in_shardings=(P("stage"), P("stage")),
        out_shardings=(P(), (P("stage"), P("stage"))),
        hardware=hardware,
    )

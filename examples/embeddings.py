"""A training step of two embedding tables that are split by rows. Only the rows that are looked up move.

python examples/embeddings.py [ROWS]
"""

import sys

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import shardwright as sw

LAYOUT = {"mesh": {"shard": 8}, "in_shardings": P("shard"), "out_shardings": (P("shard"), P())}


def loss(tables, users, baskets, bought):
    affinity = jnp.sum(tables["users"][users] * tables["items"][baskets].mean(axis=1), axis=-1)
    return jnp.mean(jax.nn.softplus(affinity) - bought * affinity)


def step(tables, users, baskets, bought):
    value, gradients = jax.value_and_grad(loss)(tables, users, baskets, bought)
    return jax.tree.map(lambda table, gradient: table - gradient, tables, gradients), value


def inputs(rows, batch=1024, width=32):
    keys = jax.random.split(jax.random.key(0), 5)
    tables = {"users": jax.random.normal(keys[0], (rows, width)), "items": jax.random.normal(keys[1], (rows, width))}
    users, baskets = jax.random.randint(keys[2], (batch,), 0, rows), jax.random.randint(keys[3], (batch, 6), 0, rows)
    return tables, users, baskets, jax.random.uniform(keys[4], (batch,)).round()


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    rows = int(sys.argv[1]) if sys.argv[1:] else 65536
    args = jax.jit(inputs, static_argnums=0)(rows)
    sharded = sw.jit(step, **LAYOUT)
    sw.check(sharded, *args)
    print(sw.compare(sharded, *args))

"""The gradient of a mixture of experts, with one expert on each device. Tokens travel to them by all-to-all.

python examples/experts.py [WIDTH]
"""

import sys

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw

WEIGHTS = {"router": P(), "up": P("expert"), "down": P("expert")}
LAYOUT = {"mesh": {"expert": 8}, "in_shardings": (WEIGHTS, P("expert")), "out_shardings": (P(), WEIGHTS)}


def loss(weights, tokens):
    """Each expert picks the tokens of each sequence that suit it best."""
    scores = jax.nn.softmax(tokens @ weights["router"]).transpose(0, 2, 1)
    gates, picked = lax.top_k(scores, tokens.shape[1] // scores.shape[1])
    sent = jax.vmap(lambda sequence, rows: sequence[rows])(tokens, picked)
    hidden = jax.nn.relu(jnp.einsum("becd,edh->bech", sent, weights["up"]))
    answers = gates[..., None] * jnp.einsum("bech,ehd->becd", hidden, weights["down"])
    mixed = jax.vmap(lambda sequence, rows, answer: sequence.at[rows].add(answer))(tokens, picked, answers)
    return jnp.mean(mixed**2)


def step(weights, tokens):
    return jax.value_and_grad(loss)(weights, tokens)


def inputs(width, length=256):
    sizes = {"router": (width, 8), "up": (8, width, 4 * width), "down": (8, 4 * width, width)}
    weights = {name: jax.random.normal(jax.random.key(1), size) / width**0.5 for name, size in sizes.items()}
    return weights, jax.random.normal(jax.random.key(0), (8, length, width))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    width = int(sys.argv[1]) if sys.argv[1:] else 128
    args = jax.jit(inputs, static_argnums=0)(width)
    sharded = sw.jit(step, **LAYOUT)
    sw.check(sharded, *args)
    print(sw.compare(sharded, *args))

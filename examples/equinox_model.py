"""An Equinox transformer block, written for one sequence. The planner chooses every sharding."""

import equinox as eqx
import jax
import jax.numpy as jnp
from training import VOCABULARY, follow

import shardwright as sw


class Model(eqx.Module):
    embed: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.embed = eqx.nn.Embedding(VOCABULARY, 64, key=keys[0])
        self.attention = eqx.nn.MultiheadAttention(4, 64, key=keys[1])
        self.mlp = eqx.nn.MLP(64, VOCABULARY, 256, 1, key=keys[2])

    def __call__(self, tokens):
        x = jax.vmap(self.embed)(tokens)
        return jax.vmap(self.mlp)(x + self.attention(x, x, x, mask=jnp.tri(len(tokens), dtype=bool)))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    parameters, rest = eqx.partition(Model(jax.random.key(0)), eqx.is_array)
    follow(lambda parameters, tokens: jax.vmap(eqx.combine(parameters, rest))(tokens), parameters, sw.AUTO)

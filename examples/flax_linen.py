"""A Flax Linen transformer block. Its partitioning metadata gives the shardings."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from training import VOCABULARY, follow


def dense(features, axes):
    return nn.Dense(features, kernel_init=nn.with_partitioning(nn.initializers.lecun_normal(), axes))


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, 64)(tokens)
        x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        x += dense(64, ("model", None))(nn.gelu(dense(256, (None, "model"))(nn.LayerNorm()(x))))
        return nn.Dense(VOCABULARY)(x)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    variables = jax.jit(Model().init)(jax.random.key(0), jnp.zeros((1, 32), int))
    follow(Model().apply, nn.unbox(variables), nn.get_partition_spec(variables))

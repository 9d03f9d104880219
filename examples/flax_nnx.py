"""A Flax NNX transformer block. Rules on the parameters' names give the shardings."""

import jax
from flax import nnx
from jax.sharding import PartitionSpec as P
from training import VOCABULARY, follow

import shardwright as sw


class Model(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.norm = nnx.Embed(VOCABULARY, 64, rngs=rngs), nnx.RMSNorm(64, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 64, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(64, 256, rngs=rngs), nnx.Linear(256, VOCABULARY, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        x += self.attention(self.norm(x), mask=nnx.make_causal_mask(tokens))
        return self.down(nnx.relu(self.up(x)))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    graph, parameters = nnx.split(Model(nnx.Rngs(0)))
    shardings = sw.shardings_by_name(parameters, {"up/kernel": P(None, "model"), "down/kernel": P("model")})
    follow(lambda parameters, tokens: nnx.merge(graph, parameters)(tokens), parameters, shardings)

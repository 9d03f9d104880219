"""A Llama and its training step, written for one device. The demo, the benchmarks and the examples share it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

__all__ = ["Llama"]

Weights = dict[str, Any]


@dataclass(frozen=True)
class Llama:
    """The defaults are those of Llama 3 8B."""

    layers: int = 32
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256
    checkpoint: bool = False
    dtype: str = "float32"

    def shapes(self) -> Weights:
        d, kv = self.width, self.width // self.heads * self.kv_heads
        layer = {"wq": (d, d), "wk": (d, kv), "wv": (d, kv), "wo": (d, d), "attention_norm": (d,), "mlp_norm": (d,)}
        layer |= {"gate": (d, self.hidden), "up": (d, self.hidden), "down": (self.hidden, d)}
        sizes = {
            "embedding": (self.vocabulary, d),
            "layers": [layer] * self.layers,
            "norm": (d,),
            "head": (d, self.vocabulary),
        }
        return jax.tree.map(
            lambda shape: jax.ShapeDtypeStruct(shape, self.dtype), sizes, is_leaf=lambda x: isinstance(x, tuple)
        )

    def specs(self, data: Any, model: Any) -> Weights:
        """The usual layout by hand: heads and hidden units over the axes `model`, the other dimension over `data`."""
        into, out_of = P(data, model), P(model, data)
        layer = dict.fromkeys(("wq", "wk", "wv", "gate", "up"), into) | {"wo": out_of, "down": out_of}
        layer |= {"attention_norm": P(), "mlp_norm": P()}
        return {"embedding": out_of, "layers": [layer] * self.layers, "norm": P(), "head": into}

    def init(self, seed: int) -> Weights:
        rng = np.random.default_rng(seed)

        def draw(s: jax.ShapeDtypeStruct) -> np.ndarray:
            return (np.ones(s.shape) if s.ndim == 1 else rng.normal(0, self.width**-0.5, s.shape)).astype(s.dtype)

        return jax.tree.map(draw, self.shapes())

    def layer(self, x: jax.Array, w: Weights) -> jax.Array:
        batch, length, _ = x.shape
        h = _rms_norm(x, w["attention_norm"])
        q, k, v = ((h @ w[name]).reshape(batch, length, -1, self.width // self.heads) for name in ("wq", "wk", "wv"))
        k, v = (jnp.repeat(t, self.heads // self.kv_heads, axis=2) for t in (_rotary(k), v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", _rotary(q), k) * q.shape[-1] ** -0.5
        scores = jnp.where(jnp.tri(length, dtype=bool), scores, -1e4)
        x = x + jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape) @ w["wo"]
        h = _rms_norm(x, w["mlp_norm"])
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]

    def loss(self, weights: Weights, tokens: jax.Array) -> jax.Array:
        """The mean cross-entropy of predicting each token from those before it."""
        x, layer = weights["embedding"][tokens[:, :-1]], jax.checkpoint(self.layer) if self.checkpoint else self.layer
        for w in weights["layers"]:
            x = layer(x, w)
        logits = (_rms_norm(x, weights["norm"]) @ weights["head"]).astype(jnp.float32)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], axis=-1).mean()

    def step(self, weights: Weights, momentum: Weights, tokens: jax.Array) -> tuple[Weights, Weights, jax.Array]:
        """One step of gradient descent with momentum."""
        loss, gradients = jax.value_and_grad(self.loss)(weights, tokens)
        momentum = jax.tree.map(lambda m, g: 0.8 * m + g, momentum, gradients)
        return jax.tree.map(lambda w, m: w - 0.1 * m, weights, momentum), momentum, loss


def _rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return scale * x * jax.lax.rsqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + 1e-5)


def _rotary(x: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, axis=-1)
    rates = 5e5 ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = jnp.outer(jnp.arange(x.shape[1]), rates)[:, None]
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)

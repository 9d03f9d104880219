"""A Llama and its training step, written for one device. The demo, the benchmarks and the examples share it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

__all__ = ["Llama"]

Weights = dict[str, Any]  # a pytree of arrays, of their shapes or of their shardings
AxisNames = str | tuple[str, ...] | None

_MOMENTUM = 0.8
_LEARNING_RATE = 0.1
_MASKED_SCORE = -1e4  # The softmax makes it zero, and it is finite even in f16.
_ROTARY_BASE = 5e5
_NORM_EPSILON = 1e-5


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
        """The shape and the type of every weight."""
        width = self.width
        kv_width = width // self.heads * self.kv_heads
        layer = {
            "wq": (width, width),
            "wk": (width, kv_width),
            "wv": (width, kv_width),
            "wo": (width, width),
            "attention_norm": (width,),
            "mlp_norm": (width,),
            "gate": (width, self.hidden),
            "up": (width, self.hidden),
            "down": (self.hidden, width),
        }
        sizes = {
            "embedding": (self.vocabulary, width),
            "layers": [layer] * self.layers,
            "norm": (width,),
            "head": (width, self.vocabulary),
        }
        return jax.tree.map(
            lambda shape: jax.ShapeDtypeStruct(shape, self.dtype), sizes, is_leaf=lambda x: isinstance(x, tuple)
        )

    def specs(self, data: AxisNames, model: AxisNames) -> Weights:
        """The usual shardings: heads and hidden units over the axes `model`, the other dimension over `data`."""
        into = P(data, model)
        out_of = P(model, data)
        layer = dict.fromkeys(("wq", "wk", "wv", "gate", "up"), into) | {"wo": out_of, "down": out_of}
        layer |= {"attention_norm": P(), "mlp_norm": P()}
        return {"embedding": out_of, "layers": [layer] * self.layers, "norm": P(), "head": into}

    def init(self, seed: int) -> Weights:
        """Random matrices, and ones as the scales of the norms."""
        rng = np.random.default_rng(seed)

        def draw(weight: jax.ShapeDtypeStruct) -> np.ndarray:
            if weight.ndim == 1:
                return np.ones(weight.shape, weight.dtype)
            return rng.normal(0, self.width**-0.5, weight.shape).astype(weight.dtype)

        return jax.tree.map(draw, self.shapes())

    def layer(self, x: jax.Array, w: Weights) -> jax.Array:
        """Causal attention, in which several query heads share their keys and values, and then a gated MLP."""
        batch, length, _ = x.shape
        by_head = (batch, length, -1, self.width // self.heads)
        h = _rms_norm(x, w["attention_norm"])
        q = (h @ w["wq"]).reshape(by_head)
        k = (h @ w["wk"]).reshape(by_head)
        v = (h @ w["wv"]).reshape(by_head)
        k = jnp.repeat(_rotary(k), self.heads // self.kv_heads, axis=2)
        v = jnp.repeat(v, self.heads // self.kv_heads, axis=2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", _rotary(q), k) * q.shape[-1] ** -0.5
        scores = jnp.where(jnp.tri(length, dtype=bool), scores, _MASKED_SCORE)
        x = x + jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape) @ w["wo"]
        h = _rms_norm(x, w["mlp_norm"])
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]

    def loss(self, weights: Weights, tokens: jax.Array) -> jax.Array:
        """The mean cross-entropy of predicting each token from those before it."""
        x = weights["embedding"][tokens[:, :-1]]
        layer = jax.checkpoint(self.layer) if self.checkpoint else self.layer
        for w in weights["layers"]:
            x = layer(x, w)
        logits = (_rms_norm(x, weights["norm"]) @ weights["head"]).astype(jnp.float32)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], axis=-1).mean()

    def step(self, weights: Weights, momentum: Weights, tokens: jax.Array) -> tuple[Weights, Weights, jax.Array]:
        """One step of gradient descent with momentum."""
        loss, gradients = jax.value_and_grad(self.loss)(weights, tokens)
        momentum = jax.tree.map(lambda m, g: _MOMENTUM * m + g, momentum, gradients)
        return jax.tree.map(lambda w, m: w - _LEARNING_RATE * m, weights, momentum), momentum, loss


def _rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return scale * x * jax.lax.rsqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + _NORM_EPSILON)


def _rotary(x: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, axis=-1)
    rates = _ROTARY_BASE ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = jnp.outer(jnp.arange(x.shape[1]), rates)[:, None]
    cos = jnp.cos(angles).astype(x.dtype)
    sin = jnp.sin(angles).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)

"""The steps of the `gpu` suite, each with the layout that an expert would give it.

A model passes every activation through `constrain`, with its role. Only the expert's annotations do anything there.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

HEAD_SIZE = 128
VOCABULARY = 128256
ROUTES = 2  # how many experts get each token
CAPACITY = 1.25  # how many tokens an expert can take, beside an even share


class Workload(NamedTuple):
    """`step` takes a function `constrain(x, role)` before its arguments. `activations` has the spec of each role."""

    mesh: dict[str, int]
    step: Callable
    arguments: tuple
    in_specs: tuple
    out_specs: Any
    donated: tuple[int, ...]
    activations: dict[str, P]


@dataclass(frozen=True)
class Decoder:
    """A Llama, or with `experts` a mixture of them in the place of each MLP. It computes in bf16."""

    layers: int
    width: int
    hidden: int
    kv_heads: int = 8
    experts: int = 0
    scanned: bool = True
    saves_matmuls: bool = True  # Otherwise the backward pass computes each layer again from its input.

    def weights(self, describe):
        """The tree of `describe(*dimensions)`, where each dimension is a name and a size."""
        width, hidden = ("width", self.width), ("hidden", self.hidden)
        queries, keys = ("heads", self.width), ("heads", self.kv_heads * HEAD_SIZE)
        layer = {"q": [width, queries], "k": [width, keys], "v": [width, keys], "o": [queries, width]}
        layer |= {"attention_norm": [("scale", self.width)], "mlp_norm": [("scale", self.width)]}
        if self.experts:
            experts, inner = ("experts", self.experts), ("expert_width", self.width)
            layer |= {"gate": [experts, inner, hidden], "up": [experts, inner, hidden]}
            layer |= {"down": [experts, hidden, inner], "router": [width, ("scores", self.experts)]}
        else:
            layer |= {"gate": [width, hidden], "up": [width, hidden], "down": [hidden, width]}
        if self.scanned:
            layers = {name: describe(("layers", self.layers), *dims) for name, dims in layer.items()}
        else:
            layers = [{name: describe(*dims) for name, dims in layer.items()}] * self.layers
        words = ("vocabulary", VOCABULARY)
        return {"embedding": describe(words, width), "layers": layers, "head": describe(width, words)}

    def shapes(self, dtype):
        return self.weights(lambda *dims: jax.ShapeDtypeStruct([size for _, size in dims], dtype))

    def specs(self, **axes):
        """`axes` has the mesh axes of each dimension that is split."""
        return self.weights(lambda *dims: P(*(axes.get(name) for name, _ in dims)))


def rms_norm(x, scale=1):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype) * scale


def project(constrain, x, w):
    """Queries, keys and values, as [batch, position, head, feature]."""
    h = constrain(rms_norm(x, w["attention_norm"]), "input")
    return [constrain((h @ w[name]).reshape(*x.shape[:2], -1, HEAD_SIZE), "heads") for name in "qkv"]


def attend(constrain, q, k, v, visible):
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, HEAD_SIZE)
    scores = constrain(jnp.einsum("bqhgd,bkhd->bhqgk", grouped, k), "scores")
    scores = jnp.where(visible[..., None, :], scores.astype(jnp.float32) * HEAD_SIZE**-0.5, -1e9)
    mixed = jnp.einsum("bhqgk,bkhd->bhqgd", jax.nn.softmax(scores).astype(v.dtype), v)
    return constrain(mixed.swapaxes(1, 2).reshape(*q.shape[:2], -1), "hidden")


def mlp(constrain, h, w):
    return (jax.nn.silu(constrain(h @ w["gate"], "hidden")) * constrain(h @ w["up"], "hidden")) @ w["down"]


def mixture(constrain, h, w):
    """Each sequence has a fixed number of slots at each expert, and tokens that find none are dropped."""
    experts = w["router"].shape[-1]
    slots = int(CAPACITY * ROUTES * h.shape[1] / experts)
    shares = jax.nn.softmax(constrain(h @ w["router"], "input").astype(jnp.float32))
    rank = (shares[..., None] < shares[..., None, :]).sum(-1)
    chosen = rank < ROUTES
    slot = jnp.where(chosen, jnp.cumsum(chosen, axis=1) - 1, -1)
    dispatch = constrain(jax.nn.one_hot(slot, slots, dtype=h.dtype), "input")
    sent = constrain(constrain(jnp.einsum("btec,btd->becd", dispatch, h), "input"), "experts")
    gate = constrain(jnp.einsum("becd,edf->becf", sent, w["gate"]), "experts")
    up = constrain(jnp.einsum("becd,edf->becf", sent, w["up"]), "experts")
    answers = constrain(jnp.einsum("becf,efd->becd", jax.nn.silu(gate) * up, w["down"]), "experts")
    return jnp.einsum("btec,becd->btd", dispatch * shares[..., None].astype(h.dtype), constrain(answers, "input"))


def finish_layer(constrain, x, attended, w):
    x = x + constrain(attended @ w["o"], "residual")
    h = constrain(rms_norm(x, w["mlp_norm"]), "input")
    return x + constrain((mixture if "router" in w else mlp)(constrain, h, w), "residual")


def causal_layer(constrain, x, w):
    """Also returns the keys and the values."""
    q, k, v = project(constrain, constrain(x, "residual"), w)
    return finish_layer(constrain, x, attend(constrain, q, k, v, jnp.tri(x.shape[1], dtype=bool)), w), (k, v)


def logits_of(constrain, x, weights):
    return constrain(constrain(rms_norm(x), "input") @ weights["head"], "hidden").astype(jnp.float32)


def loss_of(model, constrain, weights, tokens, targets):
    weights = jax.tree.map(lambda w: w.astype(jnp.bfloat16), weights)
    policy = jax.checkpoint_policies.dots_with_no_batch_dims_saveable if model.saves_matmuls else None

    @partial(jax.checkpoint, policy=policy, prevent_cse=not model.scanned)
    def layer(x, w):
        return causal_layer(constrain, x, w)[0], None

    x = constrain(weights["embedding"][tokens], "residual")
    if model.scanned:
        x, _ = jax.lax.scan(layer, x, weights["layers"])
    else:
        for w in weights["layers"]:
            x, _ = layer(x, w)
    logits = logits_of(constrain, x, weights)
    right = (logits * constrain(jax.nn.one_hot(targets, VOCABULARY), "hidden")).sum(-1)
    return (jax.nn.logsumexp(logits, -1) - right).mean()


def adam_step(model, constrain, state, tokens, targets):
    """The weights and both moments are in f32. Gradients are clipped by their global norm."""
    weights, means, squares = state
    loss, gradients = jax.value_and_grad(partial(loss_of, model, constrain))(weights, tokens, targets)
    norm = jnp.sqrt(sum(jnp.square(g).sum() for g in jax.tree.leaves(gradients)))
    gradients = jax.tree.map(lambda g: g / jnp.maximum(norm, 1), gradients)
    means = jax.tree.map(lambda mean, g: mean + 0.1 * (g - mean), means, gradients)
    squares = jax.tree.map(lambda square, g: square + 0.05 * (g * g - square), squares, gradients)
    weights = jax.tree.map(lambda w, m, s: w - 3e-4 * m * jax.lax.rsqrt(s + 1e-16), weights, means, squares)
    return (weights, means, squares), loss


def prefill_step(constrain, weights, tokens):
    x = constrain(weights["embedding"][tokens], "residual")
    x, cache = jax.lax.scan(partial(causal_layer, constrain), x, weights["layers"])
    return logits_of(constrain, x[:, -1:], weights).argmax(-1), cache


def decode_step(constrain, weights, cache, tokens, position):
    def layer(carry, sliced):
        x, cache = carry
        index, w = sliced
        q, *new = project(constrain, constrain(x, "residual"), w)
        at = (index, 0, position, 0, 0)
        cache = tuple(jax.lax.dynamic_update_slice(old, row[None], at) for old, row in zip(cache, new, strict=True))
        k, v = (constrain(stack[index], "heads") for stack in cache)
        attended = attend(constrain, q, k, v, jnp.arange(k.shape[1]) <= position)
        return (finish_layer(constrain, x, attended, w), cache), None

    x = constrain(weights["embedding"][tokens], "residual")
    (x, cache), _ = jax.lax.scan(layer, (x, cache), (jnp.arange(len(cache[0])), weights["layers"]))
    return logits_of(constrain, x, weights).argmax(-1), cache


def activation_specs(batch, tensor, sequence):
    """Megatron's layout. Between the blocks of a layer, positions are split over the axis `sequence`."""
    return {
        "residual": P(batch, sequence),
        "input": P(batch),
        "heads": P(batch, None, tensor),
        "scores": P(batch, tensor),
        "hidden": P(batch, None, tensor),
    }


def training(model, sequences, length=2048, **mesh):
    """The batch is split over all axes but `tensor`, and the state over all but `data`."""
    tensor = "tensor" if "tensor" in mesh else None
    batch = tuple(axis for axis in mesh if axis != "tensor")
    width = tuple(axis for axis in batch if axis != "data") or None
    activations = activation_specs(batch, tensor, tensor)
    axes = {"width": width, "heads": tensor, "hidden": tensor, "vocabulary": tensor}
    if model.experts:
        axes |= {"experts": "expert", "expert_width": "fsdp"}
        activations["experts"] = P("fsdp", "expert")
    state = (model.specs(**axes),) * 3
    tokens = jax.ShapeDtypeStruct((sequences, length), jnp.int32)
    arguments = ((model.shapes(jnp.float32),) * 3, tokens, tokens)
    in_specs = (state, P(batch), P(batch))
    return Workload(mesh, partial(adam_step, model), arguments, in_specs, (state, P()), (0,), activations)


def serving(model, sequences, length, decodes):
    """On one host, with tensor parallelism alone. The cache of keys and values is split by heads."""
    mesh = {"tensor": 8}
    weights = model.shapes(jnp.bfloat16)
    specs = model.specs(heads="tensor", hidden="tensor", vocabulary="tensor")
    by_head = (P(None, None, None, "tensor"),) * 2
    tokens = jax.ShapeDtypeStruct((sequences, 1 if decodes else length), jnp.int32)
    activations = activation_specs(None, "tensor", None if decodes else "tensor")
    if not decodes:
        return Workload(mesh, prefill_step, (weights, tokens), (specs, P()), (P(), by_head), (), activations)
    stack = jax.ShapeDtypeStruct((model.layers, sequences, length, model.kv_heads, HEAD_SIZE), jnp.bfloat16)
    arguments = (weights, (stack, stack), tokens, jax.ShapeDtypeStruct((), jnp.int32))
    return Workload(mesh, decode_step, arguments, (specs, by_head, P(), P()), (P(), by_head), (1,), activations)


LLAMA_8B = Decoder(layers=32, width=4096, hidden=14336)
LLAMA_70B = Decoder(layers=80, width=8192, hidden=28672, saves_matmuls=False)

WORKLOADS = {
    "1b-data": training(Decoder(layers=16, width=2048, hidden=8192, kv_heads=4), 64, data=16),
    "8b-fsdp": training(LLAMA_8B, 16, fsdp=8),
    "8b-hybrid": training(LLAMA_8B, 64, data=4, fsdp=8),
    "70b-fsdp-tensor": training(LLAMA_70B, 64, fsdp=8, tensor=8),
    "unrolled": training(replace(LLAMA_8B, layers=3, scanned=False), 16, fsdp=8),
    "mixture": training(replace(LLAMA_8B, layers=16, experts=8, saves_matmuls=False), 64, fsdp=2, expert=8),
    "prefill": serving(LLAMA_70B, 4, 2048, decodes=False),
    "decode": serving(LLAMA_70B, 64, 2048, decodes=True),
}

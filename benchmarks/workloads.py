"""The programs that the benchmarks run: the examples, a Llama under several layouts, a stencil and an LSTM."""

import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from shardwright.models import Llama

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import embeddings
import experts
import heat
import unet

SMALL_LLAMA = Llama(layers=2, width=256, hidden=768, heads=8, kv_heads=4, vocabulary=2048)


def llama(model, batch, length, mesh, data, heads):
    """A function, a maker of its arguments, and its layout."""
    state = model.specs(data, heads)

    def inputs():
        weights = jax.tree.map(lambda s: 0.05 * jax.random.normal(jax.random.key(0), s.shape), model.shapes())
        return weights, weights, jnp.arange(batch * (length + 1)).reshape(batch, -1) % model.vocabulary

    return (
        model.step,
        inputs,
        {"mesh": mesh, "in_shardings": (state, state, P("data")), "out_shardings": (state, state, P())},
    )


def gray_scott(side):
    """Ten steps of two fields that react and diffuse on a torus."""

    def laplacian(u):
        return sum(jnp.roll(u, shift, dim) for shift in (-1, 1) for dim in (0, 1)) - 4 * u

    def react(_, fields):
        u, v = fields
        rate = u * v * v
        return u + 0.16 * laplacian(u) - rate + 0.03 * (1 - u), v + 0.08 * laplacian(v) + rate - 0.09 * v

    def step(u, v):
        return jax.lax.fori_loop(0, 10, react, (u, v))

    def inputs():
        return tuple(jax.random.uniform(jax.random.key(0), (2, side, side)))

    tiled = (P("x", "y"),) * 2
    return step, inputs, {"mesh": {"x": 4, "y": 2}, "in_shardings": tiled, "out_shardings": tiled}


def lstm(steps, batch, width):
    """The gradient of a scanned cell, with FSDP."""

    def loss(w, xs):
        def cell(state, x):
            h, c = state
            i, f, o, u = jnp.split(jnp.concatenate([x, h], 1) @ w, 4, 1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(u)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        return (jax.lax.scan(cell, (jnp.zeros_like(xs[0]),) * 2, xs)[1] ** 2).mean()

    def inputs():
        shapes = (2 * width, 4 * width), (steps, batch, width)
        return tuple(0.05 * jax.random.normal(jax.random.key(0), shape) for shape in shapes)

    layout = {"mesh": {"data": 8}, "in_shardings": (P("data"), P(None, "data")), "out_shardings": P("data")}
    return jax.grad(loss), inputs, layout


def workloads(large):
    """The large ones are for compiling, and the others for running on a CPU."""
    model, batch = (Llama(layers=2), (16, 2048)) if large else (SMALL_LLAMA, (16, 64))
    found = {
        "llama, data parallel": llama(model, *batch, {"data": 8}, None, None),
        "llama, FSDP": llama(model, *batch, {"data": 8}, "data", None),
        "llama, FSDP and tensor parallel": llama(model, *batch, {"data": 2, "model": 4}, "data", "model"),
    }
    found["Gray-Scott"] = gray_scott(16384 if large else 2048)
    found["LSTM"] = lstm(256, 128, 2048) if large else lstm(32, 64, 256)
    sizes = {experts: (256, 2048), unet: (256, 4096), heat: (2048, 16384), embeddings: (1 << 16, 1 << 22)}
    return found | {m.__name__: (m.step, partial(m.inputs, size[large]), m.LAYOUT) for m, size in sizes.items()}

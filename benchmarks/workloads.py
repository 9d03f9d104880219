"""The programs that the benchmarks run: the examples, and a Llama under several layouts."""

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


def workloads(large):
    """The large ones are for compiling, and the others for running on a CPU."""
    model, batch = (Llama(layers=2), (16, 2048)) if large else (SMALL_LLAMA, (16, 64))
    found = {
        "llama, data parallel": llama(model, *batch, {"data": 8}, None, None),
        "llama, FSDP": llama(model, *batch, {"data": 8}, "data", None),
        "llama, FSDP and tensor parallel": llama(model, *batch, {"data": 2, "model": 4}, "data", "model"),
    }
    sizes = {experts: (256, 2048), unet: (256, 4096), heat: (2048, 16384), embeddings: (1 << 16, 1 << 22)}
    return found | {m.__name__: (m.step, partial(m.inputs, size[large]), m.LAYOUT) for m, size in sizes.items()}

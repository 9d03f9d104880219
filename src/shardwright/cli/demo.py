"""Train a small Llama on eight CPU devices, beside one device and beside XLA's partitioner."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.api.compare import Comparison
from shardwright.models import Llama

MODEL = Llama(layers=2, width=128, hidden=384, heads=8, kv_heads=4, vocabulary=512)
AXES = {"data": 2, "model": 4}


class Demo:
    def __init__(self) -> None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 8)
        self.mesh = Mesh(np.array(jax.devices()).reshape(tuple(AXES.values())), tuple(AXES))
        state = MODEL.specs("data", "model")
        self.boundary = {"in_shardings": (state, state, P("data")), "out_shardings": (state, state, P())}
        self.step = sw.jit(MODEL.step, mesh=self.mesh, **self.boundary)  # type: ignore[call-overload]

    @cached_property
    def start(self) -> tuple[object, object, np.ndarray]:
        """Weights, momentum, and a text that can be learnt: each row counts up by threes."""
        weights = MODEL.init(seed=0)
        tokens = (np.arange(16)[:, None] * 31 + 3 * np.arange(65)) % MODEL.vocabulary
        return weights, jax.tree.map(np.zeros_like, weights), tokens.astype(np.int32)

    def losses(self, steps: int) -> Iterator[tuple[float, float]]:
        """For each step, the loss on the mesh and on one device."""
        (*ours, tokens), theirs, one_device = self.start, self.start[:2], jax.jit(MODEL.step)
        for _ in range(steps):
            (*ours, loss), (*theirs, expected) = self.step(*ours, tokens), one_device(*theirs, tokens)  # type: ignore[assignment]
            yield float(loss), float(expected)

    def comparison(self) -> Comparison:
        return sw.compare(self.step, *self.start)

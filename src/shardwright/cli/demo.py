"""Train a small Llama on eight CPU devices, beside one device and beside XLA's partitioner."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import islice

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.cli.options import console, print_json
from shardwright.core.errors import ShardingError
from shardwright.core.sharding import Mesh
from shardwright.models import Llama, Weights

MODEL = Llama(layers=2, width=128, hidden=384, heads=8, kv_heads=4, vocabulary=512)
AXES = {"data": 2, "model": 4}
_DEVICES = math.prod(AXES.values())


def run_demo(steps: int, as_json: bool) -> None:
    state = MODEL.specs("data", "model")
    step = sw.jit(
        MODEL.step, mesh=_cpu_mesh(), in_shardings=(state, state, P("data")), out_shardings=(state, state, P())
    )
    out = console(stderr=as_json)
    where = f"{_DEVICES} CPU devices ({Mesh.of(AXES)})"
    out.print(f"A Llama of {MODEL.layers} layers on {where}, annotated only on its boundary.\n")
    out.print("step  Shardwright  one device", style="bold")

    start = _first_arguments()
    losses = []
    side_by_side = zip(_train(step, *start), _train(jax.jit(MODEL.step), *start), strict=True)
    for number, (loss, expected) in enumerate(islice(side_by_side, steps), 1):
        out.print(f"{number:4} {loss:12.5f} {expected:11.5f}")
        losses.append({"shardwright": loss, "one_device": expected})

    comparison = sw.compare(step, *start)
    out.print(f"\nOne step on one device of the mesh, read off the two compiled programs:\n\n{comparison}")
    out.print(f"\nShardwright moves {comparison.shardwright.bytes / comparison.xla.bytes:.2f} of XLA's bytes.")
    if as_json:
        print_json({"losses": losses, **asdict(comparison)})
    if not all(math.isclose(pair["shardwright"], pair["one_device"], rel_tol=1e-2, abs_tol=1e-3) for pair in losses):
        raise ShardingError(
            "The losses differ from those on one device. That is a fault in Shardwright: please report it."
        )


def _cpu_mesh() -> jax.sharding.Mesh:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", _DEVICES)
    devices = np.array(jax.devices()).reshape(tuple(AXES.values()))
    return jax.sharding.Mesh(devices, tuple(AXES))


def _first_arguments() -> tuple[Weights, Weights, np.ndarray]:
    """Return weights, momentum, and a text that can be learnt: each row counts up by threes."""
    weights = MODEL.init(seed=0)
    tokens = (np.arange(16)[:, None] * 31 + 3 * np.arange(65)) % MODEL.vocabulary
    return weights, jax.tree.map(np.zeros_like, weights), tokens.astype(np.int32)


def _train(
    step: Callable[..., tuple[Weights, Weights, jax.Array]], weights: Weights, momentum: Weights, tokens: np.ndarray
) -> Iterator[float]:
    """Yield the loss of one step after another."""
    while True:
        weights, momentum, loss = step(weights, momentum, tokens)
        yield float(loss)

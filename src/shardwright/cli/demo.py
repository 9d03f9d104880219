"""Train a small Llama on eight CPU devices, beside one device and beside XLA's partitioner.

Then fit a plain model into a limit that `jax.jit` passes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from rich.console import Console

import shardwright as sw
from shardwright.cli.options import console, print_json
from shardwright.core.errors import ShardingError
from shardwright.core.sharding import Mesh
from shardwright.models import Llama, Weights
from shardwright.report.explain import rewrite_totals
from shardwright.report.units import format_bytes

MODEL = Llama(layers=2, width=128, hidden=384, heads=8, kv_heads=4, vocabulary=512)
AXES = {"data": 2, "model": 4}
_DEVICES = math.prod(AXES.values())
MEMORY_LIMIT = 4e6  # of the README's first example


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
    fitting = _show_fitting(out)
    if as_json:
        print_json({"losses": losses, **asdict(comparison), "fitting": asdict(fitting)})
    if not all(math.isclose(pair["shardwright"], pair["one_device"], rel_tol=1e-2, abs_tol=1e-3) for pair in losses):
        raise ShardingError(
            "The losses differ from those on one device. That is a fault in Shardwright: please report it."
        )


def _attention_loss(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    for w in weights:
        x = x + jax.nn.softmax(x @ w @ x.mT) @ x
    return jnp.mean(x**2)


def _show_fitting(out: Console) -> sw.Comparison:
    """The README's first example."""
    step = sw.jit(
        jax.grad(_attention_loss),
        mesh={"data": _DEVICES},
        in_shardings=(P(), P("data")),
        out_shardings=P(),
        memory_limit=MEMORY_LIMIT,
    )
    arguments = [jax.ShapeDtypeStruct((8, 8), "float32")] * 4, jax.ShapeDtypeStruct((64, 256, 8), "float32")
    out.print(f"\nFour plain layers of attention, under a limit of {format_bytes(MEMORY_LIMIT)} a device.\n")
    for line in rewrite_totals(step.plan(*arguments).rewrites):
        out.print(line)
    both = sw.compare(step, *arguments)
    out.print(
        f"XLA reserves {format_bytes(both.xla.memory)} for their gradient under jax.jit, "
        f"and {format_bytes(both.shardwright.memory)} under sw.jit."
    )
    return both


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

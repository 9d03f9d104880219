"""Two ways to write one function, and how they are compared."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.sharding import NamedSharding

import shardwright as sw

RUNS = 7


@dataclass
class Contest:
    """`inputs` makes the arguments. `options` are further keywords of `sw.jit` for the plain function."""

    plain: Callable
    by_hand: Callable
    inputs: Callable
    mesh: jax.sharding.Mesh
    in_shardings: tuple
    out_shardings: object
    hardware: sw.Hardware | str = "h100"
    options: dict = field(default_factory=dict)

    @property
    def boundary(self):
        return {"in_shardings": self.in_shardings, "out_shardings": self.out_shardings}


def mesh_of(**axes):
    devices = np.array(jax.devices()[: np.prod(list(axes.values()))])
    return jax.sharding.Mesh(devices.reshape(tuple(axes.values())), tuple(axes))


def modelled(contest):
    """The costs of our plan and of the hand version, by one estimate. Nothing runs."""
    shapes = jax.eval_shape(contest.inputs)
    shared = {"mesh": contest.mesh, "hardware": contest.hardware, **contest.boundary}
    ours = sw.jit(contest.plain, **shared, **contest.options).plan(*shapes)
    by_hand = sw.jit(contest.by_hand, **shared, memory_limit=float("inf")).plan(*shapes)
    return ours.cost, by_hand.cost


def measured(contest):
    """The wall clock of ours and of the hand version under `jax.jit`, in turns. Their values must agree."""
    named = jax.tree.map(lambda spec: NamedSharding(contest.mesh, spec), contest.boundary)
    args = jax.device_put(jax.jit(contest.inputs)(), named["in_shardings"])
    ours = sw.jit(contest.plain, mesh=contest.mesh, hardware=contest.hardware, **contest.boundary, **contest.options)
    by_hand = jax.jit(contest.by_hand, **named)
    for found, expected in zip(jax.tree.leaves(ours(*args)), jax.tree.leaves(by_hand(*args)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3 * np.abs(expected).max())

    def seconds(fn):
        start = time.perf_counter()
        jax.block_until_ready(fn(*args))
        return time.perf_counter() - start

    turns = [(seconds(ours), seconds(by_hand)) for _ in range(RUNS)]
    return tuple(statistics.median(times) for times in zip(*turns, strict=True))

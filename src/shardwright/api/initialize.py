"""`sw.initialize`: make arrays where they are meant to lie."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import jax

from shardwright.api.boundary import PyTree
from shardwright.api.jit import jit
from shardwright.core.compilation import Compilation
from shardwright.core.errors import FallbackWarning, ShardingError
from shardwright.core.target.hardware import Hardware
from shardwright.report.names import op_title

# On this machine all that counts is how much a device touches.
_FRUGAL = Hardware(flops_per_s=1e6, bytes_per_s=1e9, latency_s=0, memory_bytes_per_s=1e6)


def initialize(fun: Callable[..., PyTree], /, *args: Any, shardings: PyTree) -> PyTree:
    """Call `fun(*args)` so that each device computes only its own part of the result, such as a model's parameters.

    `shardings` is a pytree prefix of the result, such as a part of `plan.in_shardings`. The values are those that one
    device would get. An op that needs a whole array, as the QR of an orthogonal initialiser does, is warned of.
    """
    meshes = [leaf.mesh for leaf in jax.tree.leaves(shardings) if hasattr(leaf, "mesh")]
    if not meshes:
        raise ShardingError("shardings names no mesh. Give NamedShardings, as in plan.in_shardings.")
    mesh = next((mesh for mesh in meshes if isinstance(mesh, jax.sharding.Mesh)), meshes[0])
    make = jit(fun, mesh=mesh, out_shardings=shardings, hardware=_FRUGAL)
    _warn_of_whole_arrays(make.plan(*args)._planned.compilation)
    return make(*args)


def _warn_of_whole_arrays(compilation: Compilation) -> None:
    """At the first op that makes a value as large as the whole of a split result, and far larger than any tile."""
    body = compilation.program.body
    whole_sizes = {port.type.size for port in compilation.results if any(port.sharding.dims)}
    largest_tile = max((value.type.size for value in body.returns), default=0)
    for op in body.walk():
        for value in op.results:
            if value.type.size in whole_sizes and value.type.size > 2 * largest_tile:
                text = f"{op.location()}: the {op_title(op)} makes a whole {value.type} on every device."
                warnings.warn(text, FallbackWarning, stacklevel=3)
                return

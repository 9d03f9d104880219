"""Make arrays where they are meant to lie."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import jax

from shardwright.api.jit import jit
from shardwright.core.errors import FallbackWarning, ShardingError
from shardwright.core.target.hardware import Hardware
from shardwright.report.names import title

# On this machine all that counts is how much a device touches.
_FRUGAL = Hardware(flops_per_s=1e6, bytes_per_s=1e9, latency_s=0, memory_bytes_per_s=1e6)


def initialize(fun: Callable[..., Any], /, *args: Any, shardings: Any) -> Any:
    """Call `fun` so that each device computes only its own tiles of the result.

    `shardings` is a pytree prefix of the result, such as a part of `plan.in_shardings`. The values are those that one
    device would get. An op that needs a whole array, as the QR of an orthogonal initialiser does, is warned of.
    """
    meshes = [leaf.mesh for leaf in jax.tree.leaves(shardings) if hasattr(leaf, "mesh")]
    if not meshes:
        raise ShardingError("shardings names no mesh. Give NamedShardings, as in plan.in_shardings.")
    mesh = next((mesh for mesh in meshes if isinstance(mesh, jax.sharding.Mesh)), meshes[0])
    make = jit(fun, mesh=mesh, out_shardings=shardings, hardware=_FRUGAL)
    plan = make.plan(*args)._planned.compilation
    whole = {type.size for type, sharding in plan.results if any(sharding.dims)}
    largest = max((v.type.size for v in plan.program.body.returns), default=0)
    for op in plan.program.body.walk():
        if found := [v.type for v in op.results if v.type.size in whole and v.type.size > 2 * largest]:
            text = f"{op.location()}: the {title(op)} makes a whole {found[0]} on every device."
            warnings.warn(text, FallbackWarning, stacklevel=2)
            break
    return make(*args)

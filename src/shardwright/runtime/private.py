"""Every use of JAX's private names. Each is tested under both supported versions."""

from __future__ import annotations

from typing import Any

import jax


def hoisted_constants(lowered: jax.stages.Lowered) -> list[Any]:
    """Closed-over arrays that JAX made the leading arguments of `main`, as 0.12 does with large ones."""
    return list(lowered._lowering.const_args)  # type: ignore[attr-defined]


def closed_over_tracers(traced: jax.stages.Traced) -> list[Any]:
    """Values of an outer trace that the function uses. They are the leading arguments of its jaxpr."""
    return list(traced._consts)


def load_lapack() -> None:
    """Register the CPU's linear algebra kernels. JAX does so only when it lowers such an op itself."""
    from jaxlib import lapack

    lapack.prepare_lapack_call("potrf_ffi", jax.numpy.dtype("float32"))


def host_callbacks(lowered: jax.stages.Lowered) -> list[Any]:
    return list(lowered._lowering.compile_args["host_callbacks"])  # type: ignore[attr-defined]

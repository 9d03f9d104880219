"""Measure the devices at hand. All of them work at once, as in a real step: CPU devices share their cores."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardwright.core.cost.prices import received_bytes
from shardwright.core.target import Hardware
from shardwright.core.target.presets import preset_for

_REPEATS = 8  # in one program, so that the time to launch it hardly counts
_RUNS = 7  # of that program, after the one that compiles it
_F32_BYTES = 4


class _Workload(NamedTuple):
    """Sizes for one device that are large enough to reach its full rates."""

    matmul_side: int
    matmul_dtype: str
    elements: int  # of an elementwise pass


_CPU_WORKLOAD = _Workload(512, "float32", 1 << 21)
_ACCELERATOR_WORKLOAD = _Workload(8192, "bfloat16", 1 << 26)


class _Link(NamedTuple):
    latency_s: float
    bytes_per_s: float


def calibrate(mesh: Mesh, say: Callable[[str], object]) -> Hardware:
    """Time a square matmul, an elementwise pass, and collectives over each axis. `say` is told what comes next."""
    device = mesh.local_devices[0]
    side, dtype, elements = _CPU_WORKLOAD if device.platform == "cpu" else _ACCELERATOR_WORKLOAD
    say("compute")
    flops_per_s = 2 * side**3 / _median_seconds(mesh, lambda x: jnp.tanh(x @ x), (side, side), dtype)
    say("memory")
    read_and_written = 2 * _F32_BYTES * elements
    memory_bytes_per_s = read_and_written / _median_seconds(mesh, lambda x: x * 0.5 + 1, (elements,))
    links = {}
    for axis, size in mesh.shape.items():
        if size > 1:
            say(f"collectives over {axis}")
            links[axis] = _measure_link(mesh, axis, elements // 4)
    latency_s = statistics.mean([link.latency_s for link in links.values()] or [0.0])

    figures = [flops_per_s, memory_bytes_per_s, latency_s, *(link.bytes_per_s for link in links.values())]
    flops_per_s, memory_bytes_per_s, latency_s, *link_rates = _share_and_round(figures, mesh)
    # How kernels fuse and run beside collectives is not measured. It is as on the nearest preset.
    nearest = Hardware.preset(preset_for("cuda" if device.platform == "gpu" else device.platform, device.device_kind))
    return Hardware(
        flops_per_s=flops_per_s,
        bytes_per_s=dict(zip(links, link_rates, strict=True)) or memory_bytes_per_s,
        latency_s=latency_s,
        memory_bytes_per_s=memory_bytes_per_s,
        memory_bytes=(device.memory_stats() or {}).get("bytes_limit"),
        overlap=nearest.overlap,
        streams=nearest.streams,
        chip=nearest.chip,
    )


def _measure_link(mesh: Mesh, axis: str, elements: int) -> _Link:
    """From a reduce-scatter and an all-gather: of the smallest tile, and of one with about so many `elements`."""

    def scatter_and_gather(x: jax.Array) -> jax.Array:
        # Without an op between them, XLA would make the two into one.
        return lax.all_gather(jnp.abs(lax.psum_scatter(x, axis, tiled=True)), axis, tiled=True)

    members = mesh.shape[axis]
    elements -= elements % members
    small_s = _median_seconds(mesh, scatter_and_gather, (members,))
    large_s = _median_seconds(mesh, scatter_and_gather, (elements,))
    transfer_s = max(large_s - small_s, large_s / 2)  # Noise can make the difference tiny.
    return _Link(small_s / 2, received_bytes("all_reduce", _F32_BYTES * elements, members) / transfer_s)


def _median_seconds(
    mesh: Mesh, step: Callable[[jax.Array], jax.Array], tile: tuple[int, ...], dtype: str = "float32"
) -> float:
    """The time of `step` on a tile of that shape."""
    spec = PartitionSpec(mesh.axis_names)
    whole = (tile[0] * mesh.size, *tile[1:])

    def repeat(x: jax.Array) -> jax.Array:
        return lax.fori_loop(0, _REPEATS, lambda _, x: step(x), x)

    def draw() -> jax.Array:
        return jax.random.normal(jax.random.key(0), whole, dtype) / tile[-1] ** 0.5

    per_device = jax.shard_map(repeat, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    program = jax.jit(per_device, donate_argnums=0)
    make_input = jax.jit(draw, out_shardings=NamedSharding(mesh, spec))
    times = []
    for _ in range(1 + _RUNS):
        x = make_input().block_until_ready()
        start = time.perf_counter()
        program(x).block_until_ready()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) / _REPEATS


def _share_and_round(figures: list[float], mesh: Mesh) -> list[float]:
    """The first process's figures, to three digits. All must plan from the same."""
    if mesh.is_multi_process:
        from jax.experimental.multihost_utils import broadcast_one_to_all

        figures = broadcast_one_to_all(jnp.array(figures)).tolist()
    return [float(f"{figure:.3g}") for figure in figures]

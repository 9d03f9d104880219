"""Measure the devices at hand. All of them work at once, as in a real step: CPU devices share their cores."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from shardwright.core.cost.prices import received_bytes
from shardwright.core.target import Hardware

_REPEATS = 8  # in one program, so that the time to launch it hardly counts
_RUNS = 7


def _seconds(mesh: jax.sharding.Mesh, step: Callable[[Any], Any], shape: tuple[int, ...], dtype: str) -> float:
    """The median time of `step` on a tile of `shape`."""

    def repeated(x: Any) -> Any:
        return lax.fori_loop(0, _REPEATS, lambda _, x: step(x), x)

    spec, whole = PartitionSpec(mesh.axis_names), (shape[0] * mesh.size, *shape[1:])
    program = jax.jit(
        jax.shard_map(repeated, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False), donate_argnums=0
    )
    draw = jax.jit(
        lambda: jax.random.normal(jax.random.key(0), whole, dtype) / shape[-1] ** 0.5,
        out_shardings=NamedSharding(mesh, spec),
    )
    times = []
    for _ in range(_RUNS + 1):
        x, start = draw().block_until_ready(), time.perf_counter()
        program(x).block_until_ready()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) / _REPEATS


def calibrate(mesh: jax.sharding.Mesh, say: Callable[[str], object]) -> Hardware:
    """Compute is a square matmul, in f32 on CPUs and else in bf16. Memory is an elementwise pass, read and written.
    A link is a reduce-scatter and an all-gather, of a small and a large tile."""
    device = mesh.local_devices[0]
    side, elements, dtype = (512, 1 << 21, "float32") if device.platform == "cpu" else (8192, 1 << 26, "bfloat16")
    say("compute")
    flops = 2 * side**3 / _seconds(mesh, lambda x: jnp.tanh(x @ x), (side, side), dtype)
    say("memory")
    memory = 8 * elements / _seconds(mesh, lambda x: x * 0.5 + 1, (elements,), "float32")
    links, latencies = {}, []
    for name, n in mesh.shape.items():
        if n > 1:
            say(f"collectives over {name}")

            def both(x: Any, name: str = name) -> Any:
                return lax.all_gather(jnp.abs(lax.psum_scatter(x, name, tiled=True)), name, tiled=True)

            tile = elements // 4 // n * n
            small, large = (_seconds(mesh, both, (size,), "float32") for size in (n, tile))
            latencies.append(small / 2)
            links[name] = received_bytes("all_reduce", 4 * tile, n) / max(large - small, large / 2)
    figures = [flops, memory, statistics.mean(latencies or [0.0]), *links.values()]
    if mesh.is_multi_process:  # All must plan from the same figures.
        from jax.experimental.multihost_utils import broadcast_one_to_all

        figures = broadcast_one_to_all(jnp.array(figures)).tolist()
    flops, memory, latency, *rates = (float(f"{figure:.3g}") for figure in figures)
    return Hardware(
        flops_per_s=flops,
        bytes_per_s=dict(zip(links, rates, strict=True)) or memory,
        latency_s=latency,
        memory_bytes_per_s=memory,
        memory_bytes=(device.memory_stats() or {}).get("bytes_limit"),
        overlap=device.platform == "tpu",
    )

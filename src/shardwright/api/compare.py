"""Our compiled program beside the one that XLA's partitioner makes for the same boundary."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import NamedSharding

from shardwright.api.jit import planned
from shardwright.core.errors import ShardingError
from shardwright.jax_runtime.arrays import put, raw
from shardwright.jax_runtime.trace import shape_of
from shardwright.report.compiled import memory, traffic
from shardwright.report.tables import table
from shardwright.report.units import duration, size


@dataclass(frozen=True)
class Reading:
    """One call on one device, read off a compiled program. `seconds` is a measured median, if one was asked for."""

    bytes: float
    collectives: Mapping[str, int]
    memory: int
    seconds: float | None


@dataclass(frozen=True, repr=False)
class Comparison:
    shardwright: Reading
    xla: Reading

    def __repr__(self) -> str:
        rows, timed = [], self.xla.seconds is not None
        for name, r in (("Shardwright", self.shardwright), ("XLA", self.xla)):
            kinds = ", ".join(f"{n} {kind}" for kind, n in sorted(r.collectives.items())) or "none"
            rows.append([name, size(r.bytes), size(r.memory), *[duration(r.seconds or 0)] * timed, kinds])
        return table(["partitioner", "receives>", "holds>", *["measured>"] * timed, "collectives"], rows)


def compare(step: Any, /, *args: Any, timed: int = 0, **kwargs: Any) -> Comparison:
    """Compile what `sw.jit` returned, and the same function under `jax.jit` with the same boundary.

    The arguments may be shapes, unless `timed` asks for the median of so many runs. The two take turns, and neither
    consumes a donated argument.
    """
    plan, flat, leaves = planned(step, args, kwargs)
    runner, skipped = plan._runner, len(plan._caller.constants)
    if runner.odd_ins or runner.odd_outs:
        raise ShardingError("XLA cannot take uneven or partial shardings on the boundary. Compare with even ones.")
    if timed and any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        raise ShardingError("Only arrays can be timed, not their shapes. Pass arrays, or leave out `timed`.")
    ins: list[NamedSharding] = runner.in_shardings[skipped:]
    donated = tuple(i - skipped for i in plan._body.donated)

    def ours(*leaves: Any) -> Any:
        return tuple(runner.run(raw([*plan._caller.constants, *leaves]), traced=True))

    def theirs(*leaves: Any) -> Any:
        return tuple(raw(jax.tree.leaves(flat(*leaves))))

    boundary: dict[str, Any] = {"in_shardings": tuple(ins), "out_shardings": tuple(runner.out_shardings)}
    with jax.set_mesh(runner.devices):
        functions = [jax.jit(f, **boundary, donate_argnums=donated, keep_unused=True) for f in (ours, theirs)]
        lowered = [function.lower(*map(shape_of, leaves)) for function in functions]
        compiled = [program.compile() for program in lowered]
    times: list[list[float]] = [[], []]
    placed = list(map(put, leaves, ins)) if timed else []
    for _ in range(timed and timed + 1):
        for program, taken in zip(compiled, times, strict=True):
            given = jax.block_until_ready([x.copy() if i in donated else x for i, x in enumerate(placed)])
            start = time.perf_counter()
            jax.block_until_ready(program(*given))
            taken.append(time.perf_counter() - start)
    readings = []
    for text, program, taken in zip(lowered, compiled, times, strict=True):
        moved, counts = traffic(text, plan.mesh.size)
        readings.append(Reading(moved, dict(counts), memory(program), statistics.median(taken[1:]) if timed else None))
    return Comparison(*readings)

"""`sw.compare`: our compiled program beside the one that XLA's partitioner makes for the same boundary."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from shardwright.api.boundary import PyTree
from shardwright.api.jit import plan_call
from shardwright.core.errors import ShardingError
from shardwright.jax_runtime.arrays import put, to_tensors
from shardwright.jax_runtime.trace import shape_of
from shardwright.report.compiled import read_traffic, reserved_bytes
from shardwright.report.tables import table
from shardwright.report.units import format_bytes, format_seconds


@dataclass(frozen=True)
class Reading:
    """What one call costs one device, read off a program that XLA has compiled.

    Attributes:
        bytes: what the device receives from others.
        collectives: how many of each kind run, such as `{"all_reduce": 2}`.
        memory: the bytes that XLA reserves on the device.
        seconds: the median of the measured runs, or None if none were asked for.
    """

    bytes: float
    collectives: Mapping[str, int]
    memory: int
    seconds: float | None


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `sw.compare` returns. It prints as a table.

    Attributes:
        shardwright: the cost of the function as Shardwright partitions it.
        xla: the cost of the same function under `jax.jit`.
    """

    shardwright: Reading
    xla: Reading

    def __repr__(self) -> str:
        is_timed = self.xla.seconds is not None
        headings = ["partitioner", "receives>", "holds>"]
        if is_timed:
            headings.append("measured>")
        rows = []
        for name, reading in (("Shardwright", self.shardwright), ("XLA", self.xla)):
            row = [name, format_bytes(reading.bytes), format_bytes(reading.memory)]
            if is_timed:
                row.append(format_seconds(reading.seconds or 0))
            kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(reading.collectives.items()))
            rows.append([*row, kinds or "none"])
        return table([*headings, "collectives"], rows)


def compare(step: Callable[..., PyTree], /, *args: Any, timed: int = 0, **kwargs: Any) -> Comparison:
    """Compile `step`, which `sw.jit` returned, and the same function under `jax.jit`, and say what each costs.

    Both get the plan's shardings and `compiler_options`. The arguments may be shapes, unless `timed` asks for the
    median of so many runs. The two take turns, and neither consumes a donated argument.
    """
    call = plan_call(step, args, kwargs)
    plan = call.plan
    runner = plan._runner
    if runner.uneven_ins or runner.uneven_outs:
        raise ShardingError("XLA cannot take uneven or partial shardings on the boundary. Compare with even ones.")
    if timed and not call.has_only_arrays:
        raise ShardingError("Only arrays can be timed, not their shapes. Pass arrays, or leave out `timed`.")
    constants = plan._caller.constants
    ins = tuple(runner.in_shardings[len(constants) :])
    outs = tuple(runner.out_shardings)
    donated = tuple(i - len(constants) for i in plan._body.donated)

    def ours(*leaves: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(runner.run(to_tensors([*constants, *leaves]), traced=True))

    def theirs(*leaves: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(to_tensors(jax.tree.leaves(call.function(*leaves))))

    def lower(function: Callable[..., PyTree]) -> jax.stages.Lowered:
        options: dict[str, Any] = {**runner.jit_options, "keep_unused": True}
        jitted = jax.jit(function, in_shardings=ins, out_shardings=outs, donate_argnums=donated, **options)
        return jitted.lower(*map(shape_of, call.leaves))

    with jax.set_mesh(runner.devices):
        lowered = [lower(ours), lower(theirs)]
        compiled = [program.compile() for program in lowered]
    medians = _time_in_turns(compiled, list(map(put, call.leaves, ins)), donated, timed) if timed else [None, None]
    readings = []
    for lowering, program, seconds in zip(lowered, compiled, medians, strict=True):
        moved = read_traffic(lowering, plan.mesh.size)
        readings.append(Reading(moved.bytes, dict(moved.collectives), reserved_bytes(program), seconds))
    return Comparison(*readings)


def _time_in_turns(
    programs: Sequence[jax.stages.Compiled], arrays: Sequence[jax.Array], donated: Collection[int], runs: int
) -> list[float | None]:
    """The median seconds of each program. A first run warms up, and does not count."""
    times: list[list[float]] = [[] for _ in programs]
    for _ in range(1 + runs):
        for program, taken in zip(programs, times, strict=True):
            given = jax.block_until_ready([x.copy() if i in donated else x for i, x in enumerate(arrays)])
            start = time.perf_counter()
            jax.block_until_ready(program(*given))
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times]

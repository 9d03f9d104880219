"""Find a module's kernels, and run one on either back end."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardwright.core.ir import Op
from shardwright.core.ir.program import walk_all
from shardwright.xegpu import chips
from shardwright.xegpu.kernel import Launch, asks_for_subgroup_id, is_kernel
from shardwright.xegpu.passes import apply_to_kernels, to_lanes, to_subgroups
from shardwright.xegpu.simulator.workgroup import simulate


def find_kernels(module: Op) -> dict[str, Op]:
    """The module's kernels, by name."""
    return {op.attr("sym_name"): op for op in walk_all(module) if is_kernel(op)}


def run_kernel(
    module: Op,
    kernel: Op,
    arrays: Sequence[np.ndarray],
    backend: str = "numpy",
    workgroups: tuple[int, ...] = (),
    subgroups: int | None = None,
    chip: str | None = None,
) -> list[np.ndarray]:
    """Run a kernel on copies of `arrays`, and return its buffers. For OpenCL it is first distributed to lanes."""
    parent = next(op for op in walk_all(module) if op.regions and kernel in op.regions[0].ops)
    chip = chip or chips.target_of(parent)
    subgroup_size = chips.subgroup_size(chip)

    if backend == "opencl":
        # Every command that reads MLIR imports this module, and few need the generator.
        from shardwright.xegpu.opencl.runtime import CompiledKernel

        kernel = apply_to_kernels(kernel, to_lanes, chip)
        compiled = CompiledKernel(kernel, Launch.of(kernel, workgroups, subgroups, subgroup_size), arrays)
        compiled.run()
        return compiled.results()

    if asks_for_subgroup_id(kernel):  # No one thread can then stand for the workgroup.
        kernel = apply_to_kernels(kernel, to_subgroups, chip)
    launch = Launch.of(kernel, workgroups, subgroups, subgroup_size)
    if launch.lanes > 1:
        subgroup_size = launch.lanes
    functions = {op.attr("sym_name"): op for op in parent.regions[0].ops if op.name.endswith(".func")}
    return simulate(kernel, functions, arrays, launch, subgroup_size)

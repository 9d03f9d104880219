"""Find a module's kernels, and run one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardwright.core.ir import Op
from shardwright.core.ir.program import everything
from shardwright.xegpu import chips
from shardwright.xegpu.kernel import Launch, is_kernel, is_told_apart
from shardwright.xegpu.passes import on_kernels, to_lanes, to_subgroups
from shardwright.xegpu.simulator.workgroup import simulate


def kernels(module: Op) -> dict[str, Op]:
    functions = (op for op in everything(module) if op.name.endswith(".func") and op.regions)
    return {op.attr("sym_name"): op for op in functions if is_kernel(op)}


def launched(
    module: Op,
    kernel: Op,
    arrays: Sequence[np.ndarray],
    backend: str = "numpy",
    workgroups: tuple[int, ...] = (),
    subgroups: int | None = None,
    chip: str | None = None,
) -> list[np.ndarray]:
    """The kernel's buffers afterwards. For OpenCL it is first distributed to lanes."""
    home = next(op for op in everything(module) if op.regions and kernel in op.regions[0].ops)
    chip = chip or chips.of(home)
    width = chips.LANES.get(chip or "", 16)
    if backend == "opencl":
        from shardwright.xegpu.opencl.runtime import Compiled

        kernel = on_kernels(kernel, to_lanes, chip)
        compiled = Compiled(kernel, Launch.of(kernel, workgroups, subgroups, width), arrays)
        compiled.run()
        return compiled.results()
    if is_told_apart(kernel):  # No one thread can then stand for the workgroup.
        kernel = on_kernels(kernel, to_subgroups, chip)
    launch = Launch.of(kernel, workgroups, subgroups, width)
    functions = {op.attr("sym_name"): op for op in home.regions[0].ops if op.name.endswith(".func")}
    return simulate(kernel, functions, arrays, launch, launch.lanes if launch.lanes > 1 else width)

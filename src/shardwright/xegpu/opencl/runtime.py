"""Build a generated kernel on an OpenCL device that has sub-groups of the right size, and run it."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op
from shardwright.mlir.asm.places import refusal
from shardwright.xegpu.kernel import Launch, argument_types
from shardwright.xegpu.opencl.generate import generate


@cache
def opened() -> tuple[Any, Any]:
    """A context, which must be kept alive, and its queue."""
    # Intel's runtime from PyPI does not register itself.
    if (installed := Path(sys.prefix, "lib", "libintelocl.so")).exists():
        os.environ.setdefault("OCL_ICD_VENDORS", str(installed))
    try:
        import pyopencl as cl
    except ImportError:
        raise ShardingError("The OpenCL back end needs PyOpenCL. Install Shardwright's extra opencl.") from None
    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:
        devices = []
    for device in devices:
        if {"cl_intel_required_subgroup_size", "cl_khr_subgroup_shuffle"} <= set(device.extensions.split()):
            return (context := cl.Context([device])), cl.CommandQueue(context)
    raise ShardingError(
        "No OpenCL device has sub-groups of a given size. For the CPU, pip install intel-opencl-rt intel-cmplr-lib-rt."
    )


def built(text: str) -> Any:
    """The kernel named `run`."""
    import pyopencl as cl

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        return cl.Kernel(cl.Program(opened()[0], text).build("-cl-std=CL3.0"), "run")


class Compiled:
    """A lane's program, with its buffers on the device. They start as `arrays`."""

    def __init__(self, kernel: Op, launch: Launch, arrays: Sequence[np.ndarray]) -> None:
        self.generated, (context, self.queue), self.op = generate(kernel, launch, arrays), opened(), kernel
        import pyopencl as cl

        pairs = zip(arrays, argument_types(kernel), strict=True)
        self.arrays = [np.array(x, order="C") for x, type in pairs if type.kind in ("memref", "*")] + [
            np.zeros(1, "i4")
        ]
        local = launch.lanes, launch.subgroups, 1
        self.sizes = tuple(np.multiply(launch.workgroups, local).tolist()), local
        try:
            self.kernel = built(self.generated.text)
            contents = (x.tobytes() or bytes(8) for x in self.arrays)
            self.buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=c) for c in contents]
        except cl.Error as error:
            raise refusal(kernel, f"OpenCL cannot build this kernel: {error!s:.600}") from None

    def run(self) -> None:
        import pyopencl as cl

        try:
            self.kernel(self.queue, *self.sizes, *self.buffers).wait()
        except cl.Error as error:
            raise refusal(self.op, f"OpenCL cannot run this kernel: {error!s:.300}. Try fewer subgroups.") from None

    def results(self) -> list[np.ndarray]:
        import pyopencl as cl

        for x, buffer in zip(self.arrays, self.buffers, strict=True):
            if x.size:
                cl.enqueue_copy(self.queue, x.reshape(-1).view(np.uint8), buffer)
        if fault := self.arrays[-1][0]:
            op = self.generated.faults[fault - 1]
            raise refusal(op, f"{op.name} goes out of bounds. The simulator says where: leave --backend out.")
        return self.arrays[:-1]

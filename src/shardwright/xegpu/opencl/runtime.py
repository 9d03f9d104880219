"""Build a generated kernel on an OpenCL device that has sub-groups of the right size, and run it.

PyOpenCL is optional, and reads its environment when it is imported. So it is imported only after `open_device`.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op
from shardwright.mlir.asm.places import error_at
from shardwright.xegpu.kernel import Launch, argument_types, is_buffer
from shardwright.xegpu.opencl.generate import generate

if TYPE_CHECKING:
    import pyopencl

_EXTENSIONS = {"cl_intel_required_subgroup_size", "cl_khr_subgroup_shuffle"}


class OpenDevice(NamedTuple):
    context: pyopencl.Context  # must be kept alive as long as the queue
    queue: pyopencl.CommandQueue


@cache
def open_device() -> OpenDevice:
    """The first device that has the extensions for sub-groups."""
    # Intel's runtime from PyPI does not register itself.
    intel_runtime = Path(sys.prefix, "lib", "libintelocl.so")
    if intel_runtime.exists():
        os.environ.setdefault("OCL_ICD_VENDORS", str(intel_runtime))
    try:
        import pyopencl as cl
    except ImportError:
        raise ShardingError("The OpenCL back end needs PyOpenCL. Install Shardwright's extra opencl.") from None
    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:
        devices = []
    for device in devices:
        if _EXTENSIONS.issubset(device.extensions.split()):
            context = cl.Context([device])
            return OpenDevice(context, cl.CommandQueue(context))
    raise ShardingError(
        "No OpenCL device has sub-groups of a given size. For the CPU, pip install intel-opencl-rt intel-cmplr-lib-rt."
    )


def build(text: str) -> pyopencl.Kernel:
    """Compile OpenCL C, and return its kernel named `run`."""
    context = open_device().context
    import pyopencl as cl

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        return cl.Kernel(cl.Program(context, text).build("-cl-std=CL3.0"), "run")


class CompiledKernel:
    """A lane's program, with its buffers on the device. They start as copies of `arrays`."""

    def __init__(self, kernel: Op, launch: Launch, arrays: Sequence[np.ndarray]) -> None:
        self._op = kernel
        self._generated = generate(kernel, launch, arrays)
        self._device = open_device()
        import pyopencl as cl

        self._local_size = (launch.lanes, launch.subgroups, 1)
        self._global_size = tuple(np.multiply(launch.workgroups, self._local_size).tolist())
        arguments = zip(arrays, argument_types(kernel), strict=True)
        self._host_arrays = [np.array(array, order="C") for array, type in arguments if is_buffer(type)]
        self._host_arrays.append(np.zeros(1, "i4"))  # for the number of a fault
        contents = [array.tobytes() or bytes(8) for array in self._host_arrays]  # OpenCL has no empty buffers.
        try:
            self._kernel = build(self._generated.text)
            self._buffers = [cl.Buffer(self._device.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x) for x in contents]
        except cl.Error as error:
            raise error_at(kernel, f"OpenCL cannot build this kernel: {error!s:.600}") from None

    def run(self) -> None:
        import pyopencl as cl

        try:
            self._kernel(self._device.queue, self._global_size, self._local_size, *self._buffers).wait()
        except cl.Error as error:
            raise error_at(self._op, f"OpenCL cannot run this kernel: {error!s:.300}. Try fewer subgroups.") from None

    def results(self) -> list[np.ndarray]:
        """The buffers as they are on the device, unless an access has gone out of bounds."""
        import pyopencl as cl

        for array, buffer in zip(self._host_arrays, self._buffers, strict=True):
            if array.size:
                cl.enqueue_copy(self._device.queue, array.reshape(-1).view(np.uint8), buffer)
        *results, fault = self._host_arrays
        if fault.item():
            op = self._generated.faults[fault.item() - 1]
            raise error_at(op, f"{op.name} goes out of bounds. The simulator says where: leave --backend out.")
        return results

"""What a kernel's values are while it is simulated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardwright.mlir.dialects.scalars import compute
from shardwright.mlir.dialects.vector import combiner_op
from shardwright.xegpu.simulator.memory import Pointer

# An array or a NumPy scalar, a `Pointer`, a `LiveDescriptor` or a `NamedBarrier`. Its type in the IR says which.
Runtime: TypeAlias = Any


class LiveDescriptor(NamedTuple):
    """A tensor descriptor. A scattered one has no shape or strides."""

    pointer: Pointer
    offsets: np.ndarray  # a block's corner, or where each chunk starts
    shape: Sequence[int] = ()  # of the buffer
    strides: Sequence[int] = ()

    def shifted(self, by: Sequence[int]) -> LiveDescriptor:
        """The block, moved along its last dimensions."""
        shift = [0] * (len(self.offsets) - len(by)) + list(by)
        return self._replace(offsets=self.offsets + np.array(shift, int))


class NamedBarrier(NamedTuple):
    number: int
    members: int  # how many subgroups must arrive


class ThreadId(NamedTuple):
    workgroup: tuple[int, ...]  # along x, y and z
    subgroup: int
    lane: int


def combine(kind: str, dtype: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """One step of a reduction or of an atomic update."""
    return y if kind == "assign" else compute(np, combiner_op(kind, dtype), x, y)
